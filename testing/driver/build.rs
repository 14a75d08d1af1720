//! Links the mock like the real driver: with its soname, and with its symbols bound to itself.

const KERNELS: &str = "../../crates/busway-cuda/kernels";

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
    println!("cargo::rerun-if-changed=src/unpack.c\ncargo::rerun-if-changed={KERNELS}/unpack.cu");
    let mut build = cc::Build::new();
    build.file("src/unpack.c").include(KERNELS).opt_level(2).flag("-Wno-unknown-pragmas");
    build.flag("-fno-strict-aliasing").compile("unpack");
}
