//! Assigns a state's tensors to safetensors files, and names those files.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use serde_json::json;

use crate::{
    Layout, Result,
    safetensors::{STRUCTURE_KEY, within_limit},
};

/// The names that `from_pretrained` looks for.
pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// `O_DIRECT` needs offsets, lengths and addresses that are multiples of the disk's block.
pub const BLOCK: usize = 4096;

/// The data of all shards as one run of bytes, in which each shard starts on a [`BLOCK`].
#[derive(Debug)]
pub struct Image {
    /// Each tensor's number and offset, in the order of the offsets.
    pub tensors: Vec<(usize, usize)>,
    /// There is at least one.
    pub shards: Vec<Shard>,
}

#[derive(Debug)]
pub struct Shard {
    /// Its part of [`Image::tensors`].
    pub tensors: Range<usize>,
    pub bytes: Range<usize>,
}

impl Image {
    /// Takes each tensor's size, and a key by which the tensors of a shard are kept together. A
    /// tensor over `max_shard_size` gets a shard of its own.
    pub fn new(tensors: &[(usize, impl Ord + Copy)], max_shard_size: usize) -> Self {
        let mut image = Self { tensors: Vec::with_capacity(tensors.len()), shards: Vec::new() };
        let (mut first, mut size) = (0, 0);
        for (number, tensor) in tensors.iter().enumerate() {
            if size > 0 && size + tensor.0 > max_shard_size {
                image.add_shard(tensors, first..number);
                (first, size) = (number, 0);
            }
            size += tensor.0;
        }
        image.add_shard(tensors, first..tensors.len());
        image
    }

    fn add_shard(&mut self, tensors: &[(usize, impl Ord + Copy)], numbers: Range<usize>) {
        let mut order: Vec<_> = numbers.clone().collect();
        // The format allows no padding. In this order a size that is a multiple of 64, or of a
        // smaller power of two, also starts at such a multiple.
        order.sort_by_key(|&at| (Reverse(tensors[at].0.trailing_zeros().min(6)), tensors[at].1));
        let start = self.size().next_multiple_of(BLOCK);
        let mut end = start;
        for number in order {
            self.tensors.push((number, end));
            end += tensors[number].0;
        }
        self.shards.push(Shard { tensors: numbers, bytes: start..end });
    }

    pub fn size(&self) -> usize {
        self.shards.last().map_or(0, |shard| shard.bytes.end)
    }
}

/// The name of a shard, counted from 0. Shards that replace a checkpoint have a `tag`, since the
/// old ones must stay until the index has changed.
pub fn name(number: usize, count: usize, tag: Option<u32>) -> String {
    let tag = tag.map(|tag| format!("save{tag:08x}-")).unwrap_or_default();
    format!("model-{tag}{:05}-of-{count:05}.safetensors", number + 1)
}

/// If [`name`] could give this name, whether it has a tag.
fn has_tag(name: &str) -> Option<bool> {
    let middle = name.strip_prefix("model-")?.strip_suffix(".safetensors")?;
    let is_number = |text: &str| text.len() >= 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_tag = |text: &str| text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let tagged = middle.strip_prefix("save").and_then(|rest| rest.split_once('-'));
    let tagged = tagged.filter(|parts| is_tag(parts.0));
    let (number, count) = tagged.map_or(middle, |parts| parts.1).split_once("-of-")?;
    (is_number(number) && is_number(count)).then_some(tagged.is_some())
}

pub fn is_shard(name: &str) -> bool {
    has_tag(name).is_some()
}

pub fn is_replacement(name: &str) -> bool {
    has_tag(name) == Some(true)
}

/// The text of an index, from each tensor's name, layout and file.
pub fn encode_index<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a Layout, &'a str)> + Clone,
    structure: Option<&str>,
) -> Result<String> {
    let total_size: usize = tensors.clone().map(|tensor| tensor.1.size()).sum();
    let files: BTreeMap<_, _> = tensors.map(|(name, _, file)| (name, file)).collect();
    let mut index = json!({"metadata": {"total_size": total_size}, "weight_map": files});
    if let Some(structure) = structure {
        index["metadata"][STRUCTURE_KEY] = structure.into();
    }
    within_limit(format!("{index:#}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_are_aligned_adjacent_and_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut tensor = |_| (random.usize(..40) << random.usize(..8), random.bool());
            let tensors: Vec<_> = (0..30).map(&mut tensor).collect();
            let limit = random.usize(1..20_000);
            let image = Image::new(&tensors, limit);
            for shard in &image.shards {
                let (mut end, members) = (shard.bytes.start, &image.tensors[shard.tensors.clone()]);
                for &(number, offset) in members {
                    let size = tensors[number].0;
                    assert_eq!((offset, offset % (1 << size.trailing_zeros().min(6))), (end, 0));
                    end += size;
                }
                let filled = members.iter().filter(|member| tensors[member.0].0 > 0).count();
                assert!(end == shard.bytes.end && shard.bytes.start % BLOCK == 0);
                assert!(shard.bytes.len() <= limit || filled == 1);
            }
            let mut numbers: Vec<_> = image.tensors.iter().map(|tensor| tensor.0).collect();
            numbers.sort();
            assert!(numbers.into_iter().eq(0..30));
        }
    }

    #[test]
    fn only_the_names_of_shards_are_recognised() {
        assert_eq!(name(0, 3, None), "model-00001-of-00003.safetensors");
        assert_eq!([None, Some(7)].map(|tag| has_tag(&name(1, 2, tag))), [Some(false), Some(true)]);
        for other in [SINGLE, "model-1-of-2.safetensors", "model-saved-00001-of-00002.safetensors"]
        {
            assert!(!is_shard(other), "{other}");
        }
    }
}
