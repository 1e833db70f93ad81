//! Stand-ins for the C library's functions that take a path.
//!
//! Each compares the start of the path, and calls the real function. They unwind, because some are
//! points at which a thread can be cancelled.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use ferroce_types::Errno;

use super::{is_candidate, locate};
use crate::call;

type Path = *const c_char;
type Pointer = *mut c_void;

/// What a function returns when it fails.
trait Failure {
    const FAILURE: Self;
}

impl Failure for c_int {
    const FAILURE: Self = -1;
}

impl Failure for isize {
    const FAILURE: Self = -1;
}

impl Failure for Pointer {
    const FAILURE: Self = ptr::null_mut();
}

/// The C library's `name`, or the next stand-in for it.
#[cold]
fn look_up(name: &CStr) -> Pointer {
    // SAFETY: the arguments are C strings, and `dlopen` only looks for what is already loaded.
    unsafe {
        let mut function = ptr::null_mut();
        if name == c"realpath" && cfg!(target_arch = "x86_64") {
            // Before glibc 2.36 `dlsym` finds the oldest version, which refuses a null buffer.
            function = libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), c"GLIBC_2.3".as_ptr());
        }
        if function.is_null() {
            function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
        }
        if function.is_null() {
            // We were loaded after the C library, and the call is our own.
            let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            function = libc::dlsym(library, name.as_ptr());
        }
        function
    }
}

#[cold]
fn redirect(path: &CStr) -> Option<CString> {
    call::run(|| locate(path)).ok().flatten()
}

/// `path` is the argument's name. The mode of `open` is variadic in C, which on Linux's 64-bit
/// targets is passed as a named argument is.
macro_rules! stand_in {
    ($path:ident: $([$($name:ident)+] $arguments:tt -> $answer:ty;)*) => {
        $($(stand_in!(@one $path $name $arguments -> $answer);)+)*
    };
    (@one $path:ident $name:ident ($($argument:ident: $type:ty),*) -> $answer:ty) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $answer {
            type Real = unsafe extern "C-unwind" fn($($type),*) -> $answer;
            const NAME: &CStr =
                match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
            static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

            let mut real = REAL.load(Ordering::Relaxed);
            if real.is_null() {
                real = look_up(NAME);
                REAL.store(real, Ordering::Relaxed);
            }
            // SAFETY: it is null, or the C library's function of this name and signature.
            let Some(real) = (unsafe { mem::transmute::<Pointer, Option<Real>>(real) }) else {
                call::set_errno(Errno::ENOSYS);
                return Failure::FAILURE;
            };
            // SAFETY: the caller passes a C string or null.
            let given = (!$path.is_null()).then(|| unsafe { CStr::from_ptr($path) });
            let moved = given.filter(|path| is_candidate(path.to_bytes())).and_then(redirect);
            let $path = moved.as_deref().map_or($path, CStr::as_ptr);
            // SAFETY: these are the caller's arguments, with one valid path in place of another.
            unsafe { real($($argument),*) }
        }
    };
}

stand_in! { path:
    [open open64] (path: Path, flags: c_int, mode: c_uint) -> c_int;
    [openat openat64] (folder: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int;
    [__open_2 __open64_2 access eaccess euidaccess] (path: Path, flags: c_int) -> c_int;
    [__openat_2 __openat64_2] (folder: c_int, path: Path, flags: c_int) -> c_int;
    [faccessat] (folder: c_int, path: Path, mode: c_int, flags: c_int) -> c_int;
    [fopen fopen64 realpath] (path: Path, other: Pointer) -> Pointer;
    [__realpath_chk] (path: Path, buffer: Pointer, size: usize) -> Pointer;
    [opendir canonicalize_file_name] (path: Path) -> Pointer;
    [scandir scandir64] (path: Path, list: Pointer, filter: Pointer, order: Pointer) -> c_int;
    [chdir] (path: Path) -> c_int;
    [stat stat64 lstat lstat64] (path: Path, facts: Pointer) -> c_int;
    [fstatat fstatat64] (folder: c_int, path: Path, facts: Pointer, flags: c_int) -> c_int;
    [statx] (folder: c_int, path: Path, flags: c_int, mask: c_uint, facts: Pointer) -> c_int;
    [__xstat __xstat64 __lxstat __lxstat64] (abi: c_int, path: Path, facts: Pointer) -> c_int;
    [__fxstatat __fxstatat64]
        (abi: c_int, folder: c_int, path: Path, facts: Pointer, flags: c_int) -> c_int;
    [readlink listxattr llistxattr] (path: Path, buffer: Pointer, size: usize) -> isize;
    [__readlink_chk] (path: Path, buffer: Pointer, size: usize, room: usize) -> isize;
    [readlinkat] (folder: c_int, path: Path, buffer: Pointer, size: usize) -> isize;
    [getxattr lgetxattr] (path: Path, name: Pointer, value: Pointer, size: usize) -> isize;
}
