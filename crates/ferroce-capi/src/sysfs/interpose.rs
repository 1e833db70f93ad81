//! Stand-ins for the C library's functions that take a path.
//!
//! Each compares the start of the path, and calls the real function.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use super::{is_candidate, locate};
use crate::call;
use crate::process::{cancellable_for_program, stand_ins};

type Path = *const c_char;
type Pointer = *mut c_void;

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
        stand_ins! { real:
            plain [$name] ($($argument: $type),*) -> $answer {
                let given = (!$path.is_null()).then(|| CStr::from_ptr($path));
                let moved = given.filter(|path| is_candidate(path.to_bytes())).and_then(redirect);
                let $path = moved.as_deref().map_or($path, CStr::as_ptr);
                cancellable_for_program(|| real($($argument),*))
            }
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
