//! The boundary that every call from C crosses: it stops panics, logs a failure under the name of
//! the enclosing function, and reports it in that function's convention.

use std::any::type_name;
use std::ffi::c_int;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use ferroce_host::instruments::failures;
use ferroce_host::shield::Shield;
use ferroce_types::{Errno, Error, Result, error};

/// Returns the pointer, or null with `errno` set.
#[inline(always)]
pub fn pointer<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    run(body).unwrap_or(ptr::null_mut())
}

/// Returns 0, or the error number, which is also left in `errno`.
#[inline(always)]
pub fn code(body: impl FnOnce() -> Result<()>) -> c_int {
    run(body).map_or_else(|errno| errno.0, |()| 0)
}

/// Returns 0, or -1 with `errno` set.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    run(body).map_or(-1, |()| 0)
}

/// Returns a count or a descriptor, or -1 with `errno` set.
#[inline(always)]
pub fn count<N: From<i8>>(body: impl FnOnce() -> Result<N>) -> N {
    run(body).unwrap_or_else(|_| N::from(-1))
}

/// For functions that return nothing: a failure is only logged and left in `errno`.
#[inline(always)]
pub fn void(body: impl FnOnce() -> Result<()>) {
    let _ = run(body);
}

/// For functions with a convention of their own. A failure is logged and left in `errno`.
#[inline(always)]
pub fn run<T>(body: impl FnOnce() -> Result<T>) -> Result<T, Errno> {
    if !is_prepared() {
        prepare();
    }
    let _shield = Shield::raise();
    let _uncancellable = Uncancellable::begin();
    guarded(body)
}

/// As [`run`], for the data path: it comes after other calls, and holds cancellation off only
/// where it reaches a cancellation point.
#[inline(always)]
pub fn fast<T>(body: impl FnOnce() -> Result<T>) -> Result<T, Errno> {
    let _shield = Shield::raise();
    guarded(body)
}

#[inline(always)]
fn guarded<T, F: FnOnce() -> Result<T>>(body: F) -> Result<T, Errno> {
    if failures::are_planned() {
        count_call(type_name::<F>())?;
    }
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    ferroce_host::exit::hold_back();
    match outcome {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(report(type_name::<F>(), &error)),
        Err(_) => Err(recover(type_name::<F>())),
    }
}

#[cold]
fn recover(closure: &str) -> Errno {
    ferroce_host::reset_devices();
    report(closure, &error!(EIO, "a bug in ferroce ended the call"))
}

/// As [`code`], for the data path.
#[inline(always)]
pub fn fast_code(body: impl FnOnce() -> Result<()>) -> c_int {
    fast(body).map_or_else(|errno| errno.0, |()| 0)
}

/// Runs `work` with `pthread_cancel` held off.
#[inline(never)]
pub fn uncancellably<T>(work: impl FnOnce() -> T) -> T {
    let _uncancellable = Uncancellable::begin();
    work()
}

/// Holds `pthread_cancel` off, which would end the process if it struck under `catch_unwind`.
struct Uncancellable(c_int);

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

impl Uncancellable {
    fn begin() -> Self {
        const DISABLE: c_int = 1;
        let mut before = 0;
        pthread_setcancelstate(DISABLE, &mut before);
        Self(before)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}

/// Not a `Once`, which a fork could leave locked. Threads that race here both do the work.
static PREPARED: AtomicBool = AtomicBool::new(false);

/// Whether the program has made an RDMA call.
#[inline(always)]
pub fn is_prepared() -> bool {
    PREPARED.load(Ordering::Acquire)
}

#[cold]
fn prepare() {
    let _uncancellable = Uncancellable::begin();
    crate::process::prepare();
    ferroce_host::init_logging();
    failures::plan_from_env();
    // The library has its own copy of std, so a Rust program's hook is not touched.
    #[cfg(not(test))]
    panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    PREPARED.store(true, Ordering::Release);
}

/// Fails the calls that `--fail` names.
#[cold]
#[inline(never)]
fn count_call(closure: &str) -> Result<(), Errno> {
    failures::count(enclosing_function(closure)).map_err(|error| report(closure, &error))
}

#[cold]
fn report(closure: &str, error: &Error) -> Errno {
    let function = enclosing_function(closure);
    match error.errno() {
        // An empty non-blocking queue is not a failure.
        Errno::EAGAIN => tracing::trace!("{function}: {error}"),
        _ => tracing::warn!("{function}: {error}"),
    }
    set_errno(error.errno());
    error.errno()
}

fn enclosing_function(closure: &str) -> &str {
    closure.rsplit("::").find(|part| !part.starts_with('{')).unwrap_or(closure)
}

/// Sets the calling thread's `errno`.
pub fn set_errno(errno: Errno) {
    // SAFETY: the C library gives each thread a valid place for it.
    unsafe { *libc::__errno_location() = errno.0 };
}

/// A pointer argument that must not be null.
pub trait Required<T> {
    /// The argument, or `EINVAL` with its name.
    fn required(self, name: &str) -> Result<T>;
}

impl<T> Required<T> for Option<T> {
    #[inline(always)]
    fn required(self, name: &str) -> Result<T> {
        self.ok_or_else(|| null(name))
    }
}

#[cold]
fn null(name: &str) -> Error {
    error!(EINVAL, "{name} is null")
}

/// Exports functions that ignore their arguments and fail with `EOPNOTSUPP`.
macro_rules! unsupported {
    ($convention:ident -> $answer:ty, $cause:tt: $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $answer {
            $crate::call::$convention(|| ferroce_types::bail!(EOPNOTSUPP, "{}", $cause))
        }
    )*};
}
pub(crate) use unsupported;

#[cfg(test)]
mod tests {
    use std::io;

    use ferroce_types::bail;

    use super::*;

    fn errno() -> Option<i32> {
        io::Error::last_os_error().raw_os_error()
    }

    #[test]
    fn each_convention_reports_the_error_number() {
        assert_eq!((code(|| bail!(EBUSY, "busy")), errno()), (libc::EBUSY, Some(libc::EBUSY)));
        assert_eq!((status(|| bail!(ENODEV, "gone")), errno()), (-1, Some(libc::ENODEV)));
        assert_eq!((count::<isize>(|| bail!(EBADF, "shut")), errno()), (-1, Some(libc::EBADF)));
        assert!(pointer::<u8>(|| None.required("pd")).is_null());
        assert_eq!(errno(), Some(libc::EINVAL));
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(code(|| panic!("on purpose")), libc::EIO);
    }

    #[test]
    fn the_log_names_the_function() {
        let name = std::any::type_name_of_val(&|| ());
        assert_eq!(enclosing_function(name), "the_log_names_the_function");
    }
}
