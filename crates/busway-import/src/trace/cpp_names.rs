//! The names of C++ functions and kernels.

use std::fmt;

use cpp_demangle::{DemangleOptions, Symbol};

/// A name is cut here, as templates can make one of any length.
const MAX_NAME: usize = 512;
/// How a word starts in the name of a kernel that communicates, in lower case and without underscores.
const COLLECTIVES: [&str; 12] = [
    "nccl",
    "rccl",
    "msccl",
    "nvshmem",
    "deepep::",
    "crossdevicereduce",
    "quickreduce",
    "allreduce",
    "allgather",
    "reducescatter",
    "alltoall",
    "all2all",
];
/// Inductor names a kernel for the operators around it, and DeepEP's layout kernel is local.
const NOT_COLLECTIVES: [&str; 2] = ["triton", "dispatchlayout"];

/// Demangles a name and drops its parameters. A name that is not C++'s stays as it is, and a long
/// one is truncated.
pub fn demangled(name: &str) -> String {
    struct Bounded(String);
    impl fmt::Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.push_str(text);
            if self.0.len() <= MAX_NAME { Ok(()) } else { Err(fmt::Error) }
        }
    }
    let (mut short, options) =
        (Bounded(String::new()), DemangleOptions::new().no_params().no_return_type());
    match name
        .starts_with("_Z")
        .then(|| Symbol::new(name).ok())
        .flatten()
        .map(|symbol| symbol.structured_demangle(&mut short, &options))
    {
        Some(Ok(())) => short.0,
        Some(Err(_)) if short.0.len() > MAX_NAME => short.0 + "…",
        _ => name.to_owned(),
    }
}

pub fn cut(name: &str) -> &str {
    name.char_indices().nth(MAX_NAME).map_or(name, |(end, _)| &name[..end])
}

/// Drops template arguments. Brackets that follow no name, as in Python's `<module>`, stay.
pub fn without_templates(name: &str) -> String {
    let (mut bare, mut depth) = (String::new(), 0usize);
    for character in name.chars() {
        let follows_name = || {
            bare.ends_with(|last: char| last.is_alphanumeric() || last == '_')
                && !bare.ends_with("operator")
        };
        match character {
            '<' if depth > 0 || follows_name() => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => bare.push(character),
            _ => {}
        }
    }
    bare
}

/// Whether a kernel communicates with other GPUs. Its argument types do not count.
pub fn is_collective(kernel: &str) -> bool {
    let bare = without_templates(kernel).replace("(anonymous namespace)", "");
    let (mut text, mut word_starts, mut previous) = (String::new(), Vec::new(), '_');
    for character in bare.chars().take_while(|&character| character != '(') {
        if !previous.is_ascii_alphabetic() || character.is_ascii_uppercase() {
            word_starts.push(text.len());
        }
        text.extend((character != '_').then_some(character.to_ascii_lowercase()));
        previous = character;
    }
    let has = |parts: &[&str]| {
        word_starts.iter().any(|&start| parts.iter().any(|part| text[start..].starts_with(part)))
    };
    has(&COLLECTIVES) && !has(&NOT_COLLECTIVES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_template_arguments_are_dropped() {
        assert_eq!(without_templates("a.cu:3 in A<B<int>, 2>::run<C>"), "a.cu:3 in A::run");
        for name in ["a.py:3 in <module>", "a.py:3 in f.<locals>.g", "a.cc:3 in S::operator<<"] {
            assert_eq!(without_templates(name), name);
        }
    }

    #[test]
    fn each_librarys_collectives_are_known() {
        for name in [
            "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
            "void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*, int)",
            "void deep_ep::internode_ll::dispatch<true, 7168>(void*)",
            "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)",
            "tensorrt_llm::kernels::oneShotAllReduceKernel<half>",
        ] {
            assert!(is_collective(name), "{name}");
        }
        for name in [
            "small_reduce_kernel",
            "sync_clear",
            "triton_poi_fused_add_all_reduce_0",
            "void at::native::reduce_kernel<512, AllReduceOp>(AllReduceArgs)",
            "void deep_ep::layout::get_dispatch_layout<256>(long const*)",
        ] {
            assert!(!is_collective(name), "{name}");
        }
    }
}
