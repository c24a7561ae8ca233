//! Link options of the preloaded library.

fn main() {
    // Its own references must not be interposed, and its threads and handed-out stubs must outlive any dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic,-z,nodelete,-soname,libgpunap.so");
    // glibc registers thread-local destructors under the loader's lock. Without that function, std uses a pthread key.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap=__cxa_thread_atexit_impl");
}
