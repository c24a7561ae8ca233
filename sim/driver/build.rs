//! Links the library as a stand-in for `libcuda.so.1`.

fn main() {
    // -Bsymbolic: the addresses that cuGetProcAddress returns are ours, whatever is preloaded.
    // nodelete: the restore thread and the fork handler outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
