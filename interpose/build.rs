//! Link options of the preloaded library.

fn main() {
    // Its own references must not be interposed, and its threads and handed-out stubs must outlive any dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic,-z,nodelete,-soname,libgpunap.so");
}
