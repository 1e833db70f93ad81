//! Stand-ins for the C library's functions that take a path.
//!
//! Each looks at the path's names, and calls the real function.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;

use super::path::is_candidate;
use super::{count, locate, store, tree};
use crate::process::{cancellable_for_program, stand_ins};

type Path = *const c_char;
type Pointer = *mut c_void;

const HERE: c_int = libc::AT_FDCWD;

/// Runs `real` on the place where `path` really is. It must be null, or a C string.
#[inline(always)]
unsafe fn at<T>(folder: c_int, path: Path, real: impl FnOnce(Path) -> T) -> T {
    // SAFETY: the caller's promise.
    let given = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) });
    let moved =
        given.filter(|path| is_candidate(path.to_bytes())).and_then(|it| locate(folder, it));
    real(moved.as_deref().map_or(path, CStr::as_ptr))
}

/// As [`at`], for a call that opens the file.
#[inline(always)]
unsafe fn opening<T>(folder: c_int, path: Path, real: impl FnOnce(Path) -> T) -> T {
    // SAFETY: the caller's promise, which holds for the new path too.
    unsafe {
        at(folder, path, |path| {
            if !path.is_null()
                && let Some(counter) = tree::counter_at(CStr::from_ptr(path).to_bytes())
            {
                count(folder, CStr::from_ptr(path), &counter);
            }
            real(path)
        })
    }
}

/// As [`at`], for a call that returns a resolved path, which then starts with `/sys` again.
unsafe fn resolving(path: Path, real: impl FnOnce(Path) -> *mut c_char) -> *mut c_char {
    // SAFETY: the caller's promise. The answer is null or a C string, and only gets shorter.
    unsafe {
        at(HERE, path, |moved| {
            let answer = real(moved);
            if moved != path
                && !answer.is_null()
                && let Some(shown) =
                    store::shown_as(OsStr::from_bytes(CStr::from_ptr(answer).to_bytes()).as_ref())
            {
                let shown = shown.as_os_str().as_bytes();
                answer.copy_from_nonoverlapping(shown.as_ptr().cast(), shown.len());
                answer.add(shown.len()).write(0);
            }
            answer
        })
    }
}

/// A `glob_t`.
#[repr(C)]
struct Matches {
    found: [usize; 3],
    flags: c_int,
    /// In place of the C library's own, which no stand-in sees.
    functions: [*const (); 5],
}

const OWN_FUNCTIONS: c_int = 1 << 9;

/// The mode of `open` is variadic in C, which on Linux's 64-bit targets is passed as a named
/// argument is.
macro_rules! paths {
    ($path:ident: $($how:ident $folder:tt [$($name:ident)+] $arguments:tt -> $answer:ty;)*) => {
        $($(paths!(@one $how $folder $path $name $arguments -> $answer);)+)*
    };
    (@one $how:ident ($($folder:ident)?) $path:ident $name:ident ($($argument:ident: $type:ty),*) -> $answer:ty) => {
        stand_ins! { real:
            plain [$name] ($($argument: $type),*) -> $answer {
                $how($($folder,)? $path, |$path| cancellable_for_program(|| real($($argument),*)))
            }
        }
    };
}

paths! { path:
    opening(HERE) [open open64] (path: Path, flags: c_int, mode: c_uint) -> c_int;
    opening(HERE) [__open_2 __open64_2] (path: Path, flags: c_int) -> c_int;
    opening(HERE) [fopen fopen64] (path: Path, mode: Pointer) -> Pointer;
    opening(folder) [openat openat64] (folder: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int;
    opening(folder) [__openat_2 __openat64_2] (folder: c_int, path: Path, flags: c_int) -> c_int;
    resolving() [realpath] (path: Path, buffer: Pointer) -> *mut c_char;
    resolving() [__realpath_chk] (path: Path, buffer: Pointer, size: usize) -> *mut c_char;
    resolving() [canonicalize_file_name] (path: Path) -> *mut c_char;
    at(HERE) [access eaccess euidaccess] (path: Path, mode: c_int) -> c_int;
    at(folder) [faccessat] (folder: c_int, path: Path, mode: c_int, flags: c_int) -> c_int;
    at(HERE) [opendir] (path: Path) -> Pointer;
    at(HERE) [scandir scandir64] (path: Path, list: Pointer, filter: Pointer, order: Pointer) -> c_int;
    at(folder) [scandirat scandirat64]
        (folder: c_int, path: Path, list: Pointer, filter: Pointer, order: Pointer) -> c_int;
    at(HERE) [ftw ftw64] (path: Path, visit: Pointer, depth: c_int) -> c_int;
    at(HERE) [nftw nftw64] (path: Path, visit: Pointer, depth: c_int, flags: c_int) -> c_int;
    at(HERE) [chdir] (path: Path) -> c_int;
    at(HERE) [stat stat64 lstat lstat64] (path: Path, facts: Pointer) -> c_int;
    at(folder) [fstatat fstatat64] (folder: c_int, path: Path, facts: Pointer, flags: c_int) -> c_int;
    at(folder) [statx] (folder: c_int, path: Path, flags: c_int, mask: c_uint, facts: Pointer) -> c_int;
    at(HERE) [__xstat __xstat64 __lxstat __lxstat64] (abi: c_int, path: Path, facts: Pointer) -> c_int;
    at(folder) [__fxstatat __fxstatat64]
        (abi: c_int, folder: c_int, path: Path, facts: Pointer, flags: c_int) -> c_int;
    at(HERE) [readlink listxattr llistxattr] (path: Path, buffer: Pointer, size: usize) -> isize;
    at(HERE) [__readlink_chk] (path: Path, buffer: Pointer, size: usize, room: usize) -> isize;
    at(folder) [readlinkat] (folder: c_int, path: Path, buffer: Pointer, size: usize) -> isize;
    at(HERE) [getxattr lgetxattr] (path: Path, name: Pointer, value: Pointer, size: usize) -> isize;
}

stand_ins! { real:
    plain [glob glob64] (pattern: Path, flags: c_int, on_error: Pointer, matches: *mut Matches) -> c_int {
        let given = !pattern.is_null() && !matches.is_null() && flags & OWN_FUNCTIONS == 0;
        if !given || !is_candidate(CStr::from_ptr(pattern).to_bytes()) {
            return real(pattern, flags, on_error, matches);
        }
        (*matches).functions =
            [libc::closedir as _, libc::readdir as _, opendir as _, lstat as _, stat as _];
        let status = real(pattern, flags | OWN_FUNCTIONS, on_error, matches);
        (*matches).flags &= !OWN_FUNCTIONS;
        status
    }
}
