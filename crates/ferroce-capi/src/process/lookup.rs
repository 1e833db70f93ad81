//! Finds the functions that we stand in for, by reading the loader's list of objects.
//!
//! `dlsym` takes a lock, may allocate and clears the program's `dlerror`, so a stand-in cannot call
//! it. Every search ends at the C library. Objects before that are never unloaded.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{iter, mem, ptr};

use ferroce_types::Errno;
use libc::Elf64_Sym;

/// The public start of the loader's `struct link_map`.
#[repr(C)]
struct Object {
    bias: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
    next: *const Object,
}

#[repr(C)]
struct r_debug {
    version: c_int,
    first: *const Object,
}

unsafe extern "C" {
    static _r_debug: r_debug;
    /// This object's dynamic section.
    static _DYNAMIC: [usize; 2];
}

/// The function that a call would reach if we did not stand in for it.
pub struct Next(&'static str, AtomicPtr<()>);

impl Next {
    pub const fn new(name: &'static str) -> Self {
        Self(name, AtomicPtr::new(ptr::null_mut()))
    }

    #[inline(always)]
    pub fn get(&self) -> *const () {
        let known = self.1.load(Ordering::Relaxed);
        if known.is_null() { self.find() } else { known }
    }

    #[cold]
    #[inline(never)]
    fn find(&self) -> *const () {
        extern "C" fn missing() -> isize {
            crate::call::set_errno(Errno::ENOSYS);
            -1
        }
        let mut later = objects().skip_while(|object| !object.is_ours() && !object.is_libc());
        let found = later.find_map(|object| object.find(self.0).filter(|_| !object.is_ours()));
        let found = found.or_else(|| super::absent::substitute(self.0)).unwrap_or(missing as _);
        self.1.store(found.cast_mut(), Ordering::Relaxed);
        found
    }
}

/// Whether the program's calls can reach our stand-ins.
pub fn precedes_libc() -> bool {
    objects().any(Object::is_ours)
}

/// Whether no other object stands in for the C library's `name`.
pub fn is_libcs(name: &str) -> bool {
    let mut others = objects().filter(|object| !object.is_ours());
    others.find(|object| object.find(name).is_some()).is_some_and(Object::is_libc)
}

/// The C library's own `name`.
pub fn in_libc(name: &str) -> Option<*const ()> {
    objects().last()?.find(name)
}

/// The program, and its libraries up to the C library.
fn objects() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader has finished this part of its list before any of their code runs.
    unsafe {
        let after = |object: &&Object| if object.is_libc() { None } else { object.next.as_ref() };
        iter::successors(_r_debug.first.as_ref(), after)
    }
}

impl Object {
    fn is_ours(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    fn is_libc(&self) -> bool {
        self.find("gnu_get_libc_version").is_some()
    }

    /// The address of the symbol that it defines as `name`, in the default version if there is one.
    fn find(&self, name: &str) -> Option<*const ()> {
        const STRTAB: usize = 5;
        const SYMTAB: usize = 6;
        const VERSYM: usize = 0x6fff_fff0;
        const HIDDEN: u16 = 0x8000;
        const INDIRECT_FUNCTION: u8 = 10;
        let (names, symbols) = (self.table::<c_char>(STRTAB)?, self.table::<Elf64_Sym>(SYMTAB)?);
        let versions = self.table::<u16>(VERSYM);
        // SAFETY: the tables are as ELF describes them, and the indexes come from the hash table.
        unsafe {
            let defines = |index: &usize| {
                let symbol = &*symbols.add(*index);
                let its_name = CStr::from_ptr(names.add(symbol.st_name as usize));
                symbol.st_shndx != 0 && its_name.to_bytes().iter().eq(name.as_bytes())
            };
            let is_hidden =
                |index: &usize| versions.is_some_and(|all| *all.add(*index) & HIDDEN != 0);
            let symbol =
                &*symbols.add(self.candidates(name)?.filter(defines).min_by_key(is_hidden)?);
            let address: *const () =
                ptr::with_exposed_provenance(self.bias.wrapping_add(symbol.st_value as usize));
            if symbol.st_info & 0xf != INDIRECT_FUNCTION {
                return Some(address);
            }
            let choose =
                mem::transmute::<*const (), extern "C" fn(libc::c_ulong) -> *const ()>(address);
            Some(choose(libc::getauxval(libc::AT_HWCAP) & !(1 << 62)))
        }
    }

    /// The indexes of the symbols that may have this name.
    fn candidates(&self, name: &str) -> Option<std::ops::Range<usize>> {
        const HASH: usize = 4;
        const GNU_HASH: usize = 0x6fff_fef5;
        // SAFETY: the tables are as ELF and its GNU extension describe them.
        unsafe {
            let Some(table) = self.table::<u32>(GNU_HASH) else {
                return Some(0..*self.table::<u32>(HASH)?.add(1) as usize);
            };
            let [buckets, unhashed, filter_words] = [0, 1, 2].map(|at| *table.add(at) as usize);
            let hash = name
                .bytes()
                .fold(5381_u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
            let heads = table.add(4 + 2 * filter_words);
            let first = *heads.add((hash as usize).checked_rem(buckets)?) as usize;
            let chain = heads.add(buckets + first.checked_sub(unhashed).filter(|_| first != 0)?);
            Some(first..first + 1 + (0..).take_while(|at| *chain.add(*at) & 1 == 0).count())
        }
    }

    fn table<T>(&self, wanted: usize) -> Option<*const T> {
        // SAFETY: a dynamic section is pairs of a tag and a value, up to the tag 0.
        let entries = (0..).map_while(|at| unsafe { self.dynamic.wrapping_add(at).as_ref() });
        let [_, address] =
            *entries.take_while(|[tag, _]| *tag != 0).find(|[tag, _]| *tag == wanted)?;
        // The loader relocates the section unless it is read-only, as that of the vDSO is. gVisor's
        // is linked at a negative address.
        Some(ptr::with_exposed_provenance(if address < self.bias || address.cast_signed() < 0 {
            self.bias.wrapping_add(address)
        } else {
            address
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_the_loader_finds() {
        assert_eq!(Next::new("munmap").get(), libc::munmap as *const ());
        assert_eq!(Next::new("realpath").get(), libc::realpath as *const ());
        assert_eq!(in_libc("memcpy"), Some(libc::memcpy as *const ()));
        assert!(in_libc("__xstat").is_some() && in_libc("no_such_function").is_none());
        assert!(precedes_libc() && is_libcs("malloc"));
    }
}
