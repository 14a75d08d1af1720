//! Generates `busway-cuda`'s raw bindings from NVIDIA's headers.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, ensure};
use bindgen::{EnumVariation, Formatter};

/// Exported names, as regular expressions. A `_ptds` or `_ptsz` twin uses the per-thread stream.
const FUNCTIONS: &[&str] = &[
    "cuInit|cuDriverGetVersion|cuGetErrorName|cuGetProcAddress(_v2)?",
    "cuDeviceGet(Count|Name|Attribute|PCIBusId)?",
    "cuDevicePrimaryCtx(Retain|Release(_v2)?|Reset(_v2)?)",
    "cuCtx(Create_v2|Destroy(_v2)?|GetCurrent|SetCurrent|PushCurrent_v2|PopCurrent_v2)",
    "cuCtx(GetDevice|GetFlags|GetId|Synchronize)",
    "cuStream(Create|Destroy_v2|Synchronize|Query|GetCtx|GetGreenCtx|IsCapturing)",
    "cuEvent(Create|Destroy_v2|Record|Query|Synchronize)",
    "cuThreadExchangeStreamCaptureMode|cuPointerGetAttributes",
    "cuMem(Alloc_v2|Free_v2|GetInfo_v2|GetAddressRange_v2)",
    "cuMem(HostAlloc|AllocHost_v2|FreeHost|HostRegister(_v2)?|HostUnregister)",
    "cuMemcpy(_ptds|Async|Async_ptsz)?",
    "cuMemcpy(HtoD|DtoH|2D|2DUnaligned|3D)_v2(_ptds)?",
    "cuMemcpy(HtoD|DtoH|2D|3D)Async_v2(_ptsz)?",
    "cuMemcpyBatchAsync(_v2)?(_ptsz)?|cuMemcpyWithAttributesAsync(_ptsz)?",
    "cuMemHostGetFlags|cuPointerGetAttribute|cuArray3DGetDescriptor_v2|cuCtxRecordEvent|cuMemCreate",
    "cuStream(BeginCapture(_v2|ToGraph|ToCig)?|EndCapture(ToCig)?)(_ptsz)?",
    "cuStream(WaitValue32|WaitValue64|BatchMemOp)_v2(_ptsz)?|cuLaunchHostFunc(_v2)?(_ptsz)?",
    "cu(LaunchKernel(Ex)?|LaunchCooperativeKernel|GraphLaunch)(_ptsz)?",
    "cu(StreamAddCallback|StreamWaitEvent|WaitExternalSemaphoresAsync)(_ptsz)?",
    "cuDevice(GetUuid_v2|TotalMem_v2|CanAccessPeer)|cuCtx(Enable|Disable)PeerAccess|cuMemcpyPeerAsync",
    "cuModule(LoadData|GetFunction|Unload)|cuEventElapsedTime",
    "cuMem(AllocManaged|PrefetchAsync|HostGetDevicePointer_v2)",
    "cuLibrary(LoadData|GetKernel)|cuDevicePrimaryCtxGetState",
    // Only the conformance programs call these.
    "cuArray3DCreate_v2|cuGraphInstantiateWithFlags",
    "cuMem(AllocAsync|AddressReserve|Map|SetAccess)",
    "cuDeviceGetDevResource|cuDevResourceGenerateDesc|cuGreenCtx(Create|StreamCreate)",
];

const TYPES: &str = "CU(stream|event|ctx|memcpy|memAttach)_?[fF]lags|CUstreamWaitValue_flags\
                     |CUDA_POINTER_ATTRIBUTE_ACCESS_FLAGS";

const CUPTI_FUNCTIONS: &str = "cupti(Subscribe|Unsubscribe|EnableCallback|GetCallbackName|GetResultString)\
    |cuptiActivity(Enable|Disable|RegisterCallbacks|RegisterTimestampCallback|FlushAll)\
    |cuptiActivity(GetNextRecord|GetNumDroppedRecords|ConfigureUnifiedMemoryCounter)\
    |cupti(DeviceGetChipName|ProfilerInitialize|ProfilerGetCounterAvailability)\
    |cuptiProfilerHost(Initialize|Deinitialize|ConfigAddMetrics|GetConfigImage(Size)?)\
    |cuptiProfilerHost(GetNumOfPasses|EvaluateToGpuValues)\
    |cuptiRangeProfiler(Enable|Disable|SetConfig|Start|Stop|PushRange|PopRange|DecodeData)\
    |cuptiRangeProfiler(GetCounterData(Size|Info)|CounterData(ImageInitialize|GetRangeInfo))";

const PROFILER_HEADERS: [&str; 3] =
    ["cupti_target.h", "cupti_profiler_host.h", "cupti_range_profiler.h"];

const CUPTI_TYPES: &str = "CUpti_(CallbackData|CallbackIdResource|ActivityFlag|ActivityMem(cpy|ory)Kind)\
    |CUpti_Activity(Kernel10|Memcpy6|MemcpyPtoP4|Memset4|UnifiedMemoryCounter3)";

pub fn generate(root: &Path, include: &Path) -> anyhow::Result<()> {
    let driver = bindgen::builder()
        // Without it the header hides the per-thread twins and the older versions.
        .clang_arg("-D__CUDA_API_VERSION_INTERNAL")
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(TYPES)
        .allowlist_var(
            "CU_MEMHOST(ALLOC|REGISTER)_.*|CUDA_ARRAY3D_(LAYERED|SURFACE_LDST|TEXTURE_GATHER)",
        );
    write(driver, include, "cuda.h", &root.join("crates/busway-cuda/src/sys/generated.rs"))?;
    // One header is C, but includes C++'s <string> and uses none of it.
    let stand_ins = root.join("target/bindings");
    fs::create_dir_all(&stand_ins)?;
    fs::write(stand_ins.join("string"), "")?;
    let cupti = bindgen::builder()
        .clang_arg(format!("-I{}", stand_ins.display()))
        .headers(PROFILER_HEADERS.map(|name| include.join(name).display().to_string()))
        .allowlist_function(CUPTI_FUNCTIONS)
        .allowlist_type(CUPTI_TYPES);
    write(cupti, include, "cupti.h", &root.join("crates/busway-cuda/src/cupti/generated.rs"))
}

fn write(builder: bindgen::Builder, include: &Path, name: &str, path: &Path) -> anyhow::Result<()> {
    let header = include.join(name);
    ensure!(header.is_file(), "{} does not exist", header.display());
    let bindings = builder
        .header(header.to_string_lossy())
        .clang_arg(format!("-I{}", include.display()))
        .dynamic_library_name("Api")
        .default_enum_style(EnumVariation::NewType { is_bitfield: false, is_global: false })
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .formatter(Formatter::None)
        .generate()
        .context("bindgen failed")?;

    let mut file = syn::parse_file(&with_optional_fields(&bindings.to_string()))?;
    drop_panicking_methods(&mut file);
    let notice =
        format!("// Generated by `cargo xtask bindings` from NVIDIA's {name}. Do not edit.");
    fs::write(path, format!("{notice}\n\n{}", prettyplease::unparse(&file)))?;
    ensure!(Command::new("rustfmt").arg("--edition=2024").arg(path).status()?.success());
    Ok(())
}

/// bindgen's call methods panic on a missing symbol. Without them, callers must use the fields.
fn drop_panicking_methods(file: &mut syn::File) {
    for item in &mut file.items {
        if let syn::Item::Impl(block) = item {
            block.items.retain(|item| {
                !matches!(item, syn::ImplItem::Fn(method) if method.sig.ident.to_string().starts_with("cu"))
            });
        }
    }
}

/// A table of `Result`s is large enough to overflow a small stack while it is built.
fn with_optional_fields(tokens: &str) -> String {
    tokens
        .replace(": Result < unsafe extern", ": Option < unsafe extern")
        .replace(", :: libloading :: Error > ,", "> ,")
        .replace(". map (| sym | * sym)", ". ok () . map (| sym | * sym)")
}
