//! The change to the code that fixes each finding, in the program's own framework.

use busway_analysis::report::{FindingKind, Remedy};
use busway_data::trace::Framework;

struct PerFramework {
    pytorch: &'static str,
    jax: &'static str,
    cupy: &'static str,
    cuda: &'static str,
}

/// Whether a finding that can be about either direction is about D2H copies.
pub fn is_about_downloads(kind: &FindingKind) -> bool {
    use FindingKind::*;
    matches!(kind, Pageable { copies, .. } | SmallCopies(copies) | NoOverlap { copies, .. } | LinkSaturated(copies) if copies.are_mostly_downloads())
}

/// Gives `None` for a finding that no change to the code fixes.
pub fn change(kind: &FindingKind, framework: Option<Framework>) -> Option<&'static str> {
    let lines = match kind {
        _ if is_about_downloads(kind) => for_downloads(kind),
        FindingKind::SlowLink { .. }
        | FindingKind::GpuShared { .. }
        | FindingKind::DataLoading { .. }
        | FindingKind::HostWork { .. }
        | FindingKind::HostBound { .. } => return None,
        FindingKind::PageMigration(_) => return Some("cudaMemPrefetchAsync before the kernel"),
        FindingKind::Pageable { .. } => PerFramework {
            pytorch: "tensor.pin_memory() once and reuse it, or busway.to_device(tensors)",
            jax: "jax.device_put(x, sharding.with_memory_kind(\"pinned_host\")) once, and reuse it",
            cupy: "buffer = cupyx.empty_pinned(shape, dtype) once, then array.set(buffer) or array.get(out=buffer)",
            cuda: "cudaMallocHost in place of malloc, once",
        },
        FindingKind::SmallCopies(_) => PerFramework {
            pytorch: "torch.stack(pieces).cuda()",
            jax: "jax.device_put(numpy.stack(pieces))",
            cupy: "cupy.asarray(numpy.stack(pieces))",
            cuda: "one cudaMemcpyAsync of a packed buffer, or cudaMemcpyBatchAsync",
        },
        FindingKind::SyncReadback(_) => PerFramework {
            pytorch: "keep the results as tensors, with one torch.stack(results).tolist() after the loop",
            jax: "jax.device_get(values) after the loop",
            cupy: "total += value, with one float(total) after the loop",
            cuda: "accumulate on the device, and copy once",
        },
        FindingKind::NoOverlap { .. } => PerFramework {
            pytorch: "for batch in busway.prefetch(batches), or next_batch.cuda(non_blocking=True) on a second stream",
            jax: "jax.device_put(next_batch) before this step is called",
            cupy: "next_batch.set(pinned, stream=copier), on a second cupy.cuda.Stream",
            cuda: "cudaMemcpyAsync into a second buffer, on a second stream",
        },
        FindingKind::RepeatedUpload { .. } => PerFramework {
            pytorch: "table = table.cuda() outside the loop, or module.register_buffer(...)",
            jax: "table = jax.device_put(table) outside the loop",
            cupy: "table = cupy.asarray(table) outside the loop",
            cuda: "cudaMemcpy once, outside the loop",
        },
        FindingKind::RoundTrip { .. } => PerFramework {
            pytorch: "drop the .cpu() or .numpy(), and pass the tensor on the GPU",
            jax: "drop the numpy.asarray or jax.device_get, and pass the array on the device",
            cupy: "drop the .get() or cupy.asnumpy, and pass the CuPy array",
            cuda: "pass the device pointer on, or use cudaMemcpyPeer",
        },
        FindingKind::ZeroCopy(_) => PerFramework {
            pytorch: "tensor = tensor.cuda() once, in place of a pointer to pinned memory",
            jax: "jax.device_put(x, sharding.with_memory_kind(\"device\")) once",
            cupy: "array = cupy.asarray(array) once, in place of a pointer to pinned memory",
            cuda: "cudaMalloc and one cudaMemcpy, in place of a pointer to pinned memory",
        },
        FindingKind::DeviceMemory(found) => for_remedy(found.remedy),
        FindingKind::LinkSaturated(_) => PerFramework {
            pytorch: "send uint8 or half, and convert on the GPU: x.cuda().float()",
            jax: "send uint8 or bfloat16, and call astype on the GPU",
            cupy: "send uint8 or float16, and call astype on the GPU",
            cuda: "send narrower types, and widen them in a kernel",
        },
        FindingKind::PinChurn { .. } => PerFramework {
            pytorch: "buffer = torch.empty(shape, pin_memory=True), outside the loop",
            jax: "keep one pinned_host array",
            cupy: "buffer = cupyx.empty_pinned(shape, dtype), outside the loop",
            cuda: "cudaMallocHost once, outside the loop",
        },
        FindingKind::AllocChurn { .. } => PerFramework {
            pytorch: "drop empty_cache(), and set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            jax: "unset XLA_PYTHON_CLIENT_ALLOCATOR, and leave XLA_PYTHON_CLIENT_PREALLOCATE on",
            cupy: "keep the default memory pool, and drop free_all_blocks()",
            cuda: "allocate once, or use cudaMallocAsync",
        },
        FindingKind::PeerTraffic { .. } => PerFramework {
            pytorch: "pass async_op=True to the collective, and wait where its result is needed",
            jax: "use larger batches for each device",
            cupy: "give collectives a cupy.cuda.Stream of their own",
            cuda: "issue collectives on a stream of their own",
        },
        FindingKind::LaunchBound { .. } => PerFramework {
            pytorch: "torch.compile(model, mode=\"reduce-overhead\")",
            jax: "jax.jit the whole step",
            cupy: "join small kernels with @cupy.fuse",
            cuda: "capture the step with cudaStreamBeginCapture, and replay it with cudaGraphLaunch",
        },
    };
    Some(match framework {
        Some(Framework::PyTorch) => lines.pytorch,
        Some(Framework::Jax) => lines.jax,
        Some(Framework::CuPy) => lines.cupy,
        None => lines.cuda,
    })
}

fn for_downloads(kind: &FindingKind) -> PerFramework {
    match kind {
        FindingKind::Pageable { .. } => PerFramework {
            pytorch: "busway.to_host(x) in place of x.cpu(); it also takes a whole state dict",
            jax: "busway.to_host(x) in place of jax.device_get(x)",
            cupy: "buffer = cupyx.empty_pinned(shape, dtype) once, then array.get(out=buffer)",
            cuda: "cudaMallocHost in place of malloc, once",
        },
        FindingKind::SmallCopies(_) => PerFramework {
            pytorch: "torch.stack(pieces).cpu()",
            jax: "jax.device_get(jax.numpy.stack(pieces))",
            cupy: "cupy.stack(pieces).get()",
            cuda: "pack the pieces on the device, and make one cudaMemcpyAsync",
        },
        FindingKind::NoOverlap { .. } => PerFramework {
            pytorch: "x.to(\"cpu\", non_blocking=True) on a second stream, and wait for it a step later",
            jax: "x.copy_to_host_async(), and read it a step later",
            cupy: "x.get(out=pinned, stream=copier, blocking=False), and wait for it a step later",
            cuda: "cudaMemcpyAsync from a second buffer, on a second stream",
        },
        _ => PerFramework {
            pytorch: "reduce or narrow it on the GPU first: x.half().cpu()",
            jax: "reduce it, or call astype, before jax.device_get",
            cupy: "reduce it, or call astype, before get",
            cuda: "reduce or narrow the results in a kernel first",
        },
    }
}

fn for_remedy(remedy: Remedy) -> PerFramework {
    match remedy {
        Remedy::Coalesce => PerFramework {
            pytorch: "sort the indices before a gather, or call .contiguous() once on a strided tensor",
            jax: "sort the indices before a gather, or transpose once outside the loop",
            cupy: "sort the indices before a gather, or call cupy.ascontiguousarray once",
            cuda: "a struct of arrays, with threadIdx.x along the last dimension",
        },
        Remedy::Reuse => PerFramework {
            pytorch: "torch.compile(step), or work on one tile that fits in L2 at a time",
            jax: "jax.jit the whole step, or work on one tile that fits in L2 at a time",
            cupy: "@cupy.fuse, or work on one tile that fits in L2 at a time",
            cuda: "load each tile into __shared__ once, and do all its work then",
        },
        Remedy::NarrowTypes => PerFramework {
            pytorch: "x.bfloat16() or a quantised model, and torch.compile(step) to fuse kernels",
            jax: "x.astype(jax.numpy.bfloat16), and jax.jit the whole step",
            cupy: "x.astype(cupy.float16), and @cupy.fuse",
            cuda: "__half or packed 8-bit values, widened in registers",
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_framework_gets_its_own_line() {
        for (framework, start) in [
            (Some(Framework::PyTorch), "torch."),
            (Some(Framework::Jax), "jax."),
            (Some(Framework::CuPy), "cupy."),
            (None, "one cudaMemcpyAsync"),
        ] {
            let line = change(&FindingKind::SmallCopies(Default::default()), framework).unwrap();
            assert!(line.starts_with(start), "{line}");
        }
    }
}
