//! Takes the calling thread's stack, quickly enough to do so at every post.
//!
//! Unwinding takes microseconds. So each result is kept with the places on the stack where its
//! return addresses lay. A later call at the same depth that finds them all there has the same stack.

use std::cell::RefCell;
use std::ffi::{CStr, c_int, c_void};
use std::hash::BuildHasher;
use std::ptr;
use std::sync::Mutex;

use ferroce_check::record::Frame;
use ferroce_check::{Site, Stack};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::fork::PerProcess;
use crate::lock;

const DEEPEST: usize = 64;
/// How many stacks a thread remembers of one depth.
const REMEMBERED: usize = 64;
const WORD: usize = size_of::<usize>();

/// A stack, and where each of its return addresses lies.
type Known = (Site, Box<[usize]>);

thread_local! {
    static KNOWN: RefCell<FxHashMap<usize, Vec<Known>>> = RefCell::default();
}

static ALL: PerProcess<Mutex<FxHashMap<u64, Site>>> = PerProcess::new();

#[expect(improper_ctypes, reason = "the unwinder only passes the walk on")]
unsafe extern "C" {
    fn _Unwind_Backtrace(
        step: extern "C" fn(*mut c_void, &mut Walk) -> c_int,
        walk: &mut Walk,
    ) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    fn _Unwind_GetCFA(context: *mut c_void) -> usize;
}

/// The caller's stack.
#[inline(never)]
pub fn here() -> Site {
    let depth = stack_pointer();
    let remembered = KNOWN.try_with(|known| {
        let mut known = known.try_borrow_mut().ok()?;
        let stacks = known.entry(depth).or_default();
        let place = stacks.iter().position(is_current).unwrap_or_else(|| {
            stacks.truncate(REMEMBERED);
            stacks.push(unwind(depth));
            stacks.len() - 1
        });
        stacks.swap(place, place / 2);
        Some(stacks[place / 2].0)
    });
    remembered.ok().flatten().unwrap_or_else(|| unwind(depth).0)
}

/// Under AddressSanitizer, a local variable may lie elsewhere.
#[inline(always)]
fn stack_pointer() -> usize {
    let pointer: usize;
    cfg_select! {
        // SAFETY: it only reads the register.
        target_arch = "x86_64" => unsafe { std::arch::asm!("mov {}, rsp", out(reg) pointer, options(nomem)) },
        // SAFETY: as above.
        target_arch = "aarch64" => unsafe { std::arch::asm!("mov {}, sp", out(reg) pointer, options(nomem)) },
        _ => pointer = ptr::from_ref(std::hint::black_box(&mut 0_usize)).expose_provenance(),
    }
    pointer
}

fn is_current((site, slots): &Known) -> bool {
    // SAFETY: the first slot is in the frame of `here`. Each that matches shows that the next is in
    // the frame of a caller, as it was when the stack was unwound.
    slots.iter().zip(&site.frames).all(|(slot, address)| unsafe { word_at(*slot) } == *address)
}

/// # Safety
/// `address` is an aligned place on the calling thread's stack.
unsafe fn word_at(address: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { ptr::with_exposed_provenance::<usize>(address).read_volatile() }
}

struct Walk {
    /// The end of the last frame.
    floor: usize,
    depth: usize,
    frames: Vec<usize>,
    slots: Vec<usize>,
}

#[cold]
#[inline(never)]
fn unwind(depth: usize) -> Known {
    extern "C" fn step(context: *mut c_void, walk: &mut Walk) -> c_int {
        const STOP: c_int = 5;
        const LARGEST_FRAME: usize = 16 << 20;
        // SAFETY: the unwinder passes a valid context.
        let (address, top) = unsafe { (_Unwind_GetIP(context), _Unwind_GetCFA(context)) };
        let floor = std::mem::replace(&mut walk.floor, top);
        if top <= walk.depth {
            return 0;
        }
        // A signal handler's stack may be another than that of the code that it interrupted.
        if address == 0 || top.wrapping_sub(floor) > LARGEST_FRAME || walk.frames.len() == DEEPEST {
            return STOP;
        }
        let mut slots = (floor / WORD..top / WORD).rev().map(|word| word * WORD);
        // SAFETY: the frame that ends at `top` is that of a call that has not returned.
        let Some(slot) = slots.find(|slot| unsafe { word_at(*slot) } == address) else {
            return STOP;
        };
        walk.frames.push(address);
        walk.slots.push(slot);
        0
    }
    let mut walk = Walk { floor: depth, depth, frames: Vec::new(), slots: Vec::new() };
    // SAFETY: `step` has the signature that the unwinder calls, and `walk` outlives the call.
    unsafe { _Unwind_Backtrace(step, &mut walk) };
    let id = FxBuildHasher.hash_one(&walk.frames);
    let new = || &*Box::leak(Box::new(Stack { id, frames: walk.frames.into() }));
    (*lock(ALL.get_or_init(Mutex::default)).entry(id).or_insert_with(new), walk.slots.into())
}

/// Says in which file each frame of a stack is. Those of libraries that were unloaded are left out.
pub fn locate(site: Site) -> Vec<Frame> {
    type Search<'a> = (&'a [usize], Vec<Option<Frame>>);
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `data` is the search below.
        let (info, (addresses, frames), headers, name) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (&*info, &mut *data.cast::<Search>(), headers, CStr::from_ptr((*info).dlpi_name))
        };
        for (address, frame) in addresses.iter().zip(frames) {
            let address = address.wrapping_sub(info.dlpi_addr as usize) as u64;
            let mut loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
            if loaded.any(|header| address.wrapping_sub(header.p_vaddr) < header.p_memsz) {
                let name = name.to_string_lossy();
                let path =
                    std::fs::canonicalize(if name.is_empty() { "/proc/self/exe" } else { &name });
                let module = path.map_or_else(|_| name.to_string(), |it| it.display().to_string());
                *frame = Some(Frame { module, address });
            }
        }
        0
    }
    let mut search: Search = (&site.frames, vec![None; site.frames.len()]);
    // SAFETY: `visit` takes `search` for what it is, and only during this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut search).cast()) };
    search.1.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[inline(never)]
    fn helper() -> Site {
        black_box(here())
    }

    #[test]
    fn a_remembered_stack_is_not_taken_for_that_of_another_line() {
        let rounds: Vec<_> = (0..black_box(3)).map(|_| [helper(), helper()]).collect();
        assert_ne!(rounds[0][0].id, rounds[0][1].id);
        assert!(rounds.iter().all(|round| *round == rounds[0]));
        let frames = locate(rounds[0][0]);
        assert!(frames.len() > 3, "{frames:?}");
        assert_eq!(frames[0].module, std::env::current_exe().unwrap().to_str().unwrap());
    }
}
