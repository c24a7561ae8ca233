//! The dynamic loader's own `dlsym` and `dlvsym`, which ours hide, and what else it is asked.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

/// The signature of `dlsym`.
pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
/// The signature of `dlvsym`.
pub type Dlvsym = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;

/// The `dlsym` that ours hides.
pub fn dlsym() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: that is its signature.
    unsafe { std::mem::transmute::<usize, Dlsym>(hidden(&FOUND, c"dlsym")) }
}

/// The `dlvsym` that ours hides.
pub fn dlvsym() -> Dlvsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: that is its signature.
    unsafe { std::mem::transmute::<usize, Dlvsym>(hidden(&FOUND, c"dlvsym")) }
}

fn hidden(found: &AtomicUsize, name: &CStr) -> usize {
    let mut address = found.load(Ordering::Relaxed);
    if address == 0 {
        // SAFETY: every x86-64 glibc has both functions at that version, and this library links to it.
        address = unsafe {
            let dlvsym = std::mem::transmute::<usize, Dlvsym>(glibcs_dlvsym());
            dlvsym(libc::RTLD_NEXT, name.as_ptr(), c"GLIBC_2.2.5".as_ptr()) as usize
        };
        found.store(address, Ordering::Relaxed);
    }
    address
}

/// With both look-up functions hidden, one has to be read from the symbol table of the file that has `dladdr1`.
/// It allocates nothing: allocators look symbols up while they start.
///
/// # Safety
/// That file must be glibc's, which has a GNU hash table with `dlvsym` in it.
unsafe fn glibcs_dlvsym() -> usize {
    const LINK_MAP: i32 = 2;
    const STRINGS: usize = 5;
    const SYMBOLS: usize = 6;
    const GNU_HASH: usize = 0x6fff_fef5;
    /// The start of `struct link_map`.
    #[repr(C)]
    struct Object {
        base: usize,
        name: *const c_char,
        dynamic: *const [usize; 2],
    }
    let name = c"dlvsym";
    let hash = name.to_bytes().iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
    // SAFETY: these are ELF's layouts in a file that stays loaded. Each search ends at an entry that the file has.
    unsafe {
        let mut object = std::ptr::null::<Object>();
        libc::dladdr1(libc::dladdr1 as *const c_void, &mut std::mem::zeroed(), (&raw mut object).cast(), LINK_MAP);
        let Object { base, mut dynamic, .. } = *object;
        let (mut strings, mut symbols, mut table) = (0, 0, 0);
        while let [tag @ (1..), address] = *dynamic {
            // The loader relocates these in place where it can.
            let address = if address < base { base + address } else { address };
            match tag {
                STRINGS => strings = address,
                SYMBOLS => symbols = address,
                GNU_HASH => table = address,
                _ => {}
            }
            dynamic = dynamic.add(1);
        }
        let [buckets, _, filter_words, _] = *(table as *const [u32; 4]);
        let first = *(table as *const u32).add(4 + 2 * filter_words as usize + (hash % buckets) as usize);
        let mut symbol = (symbols as *const libc::Elf64_Sym).add(first as usize);
        while CStr::from_ptr((strings + (*symbol).st_name as usize) as *const c_char) != name {
            symbol = symbol.add(1);
        }
        base + (*symbol).st_value as usize
    }
}

/// Looks a name up without leaving an error for the application's next `dlerror`.
pub fn find(handle: usize, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is from dlopen or RTLD_NEXT, and the name is a C string.
    let address = unsafe { dlsym()(handle as *mut c_void, name.as_ptr()) } as usize;
    // SAFETY: dlerror takes nothing, and its text is not used.
    unsafe { libc::dlerror() };
    (address != 0).then_some(address)
}

/// One more handle to a library, if that is loaded.
pub fn loaded(file: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string, and RTLD_NOLOAD runs no initialiser.
    let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) } as usize;
    // SAFETY: as in `find`.
    unsafe { libc::dlerror() };
    (handle != 0).then_some(handle)
}

/// Looks a name up in a loaded library and those that it needs.
pub fn find_from(file: &CStr, name: &CStr) -> Option<usize> {
    let handle = loaded(file)?;
    let address = find(handle, name);
    // SAFETY: this gives up only the handle that has just been taken.
    unsafe { libc::dlclose(handle as *mut c_void) };
    address.filter(|&address| !is_ours(address))
}

/// The loaded file that holds `address`.
pub fn object_at(address: usize) -> Option<libc::Dl_info> {
    // SAFETY: all zeros is a valid Dl_info, and dladdr only compares the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *const c_void, &mut info) != 0).then_some(info)
    }
}

/// The loader's name for the file that holds `address`.
pub fn file_at(address: usize) -> Option<CString> {
    let name = Some(object_at(address)?.dli_fname).filter(|name| !name.is_null())?;
    // SAFETY: the name of a loaded file is a C string.
    Some(unsafe { CStr::from_ptr(name) }.into())
}

/// Whether `address` lies in this library.
pub fn is_ours(address: usize) -> bool {
    let base = |address| object_at(address).map(|object| object.dli_fbase);
    base(address) == base(is_ours as *const () as usize)
}
