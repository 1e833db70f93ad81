//! Starts ferroce's own threads, of which the program should notice nothing.

use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Builder, JoinHandle};

use crate::shield::without_signals;

/// Starts a thread that takes none of the program's signals, and does not keep the process alive
/// once the program's own threads have ended, as they may after `pthread_exit` in `main`.
pub fn spawn(builder: Builder, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let count = thread_count();
    let uncounted = move || {
        let _recount = count.map(Recount);
        run();
    };
    let thread = without_signals(|| builder.spawn(uncounted))?;
    count.inspect(|count| _ = count.fetch_sub(1, SeqCst));
    Ok(thread)
}

/// glibc's count of threads. The one whose end brings it to 0 calls `exit`. Before 2.34 it is hidden.
fn thread_count() -> Option<&'static AtomicU32> {
    // SAFETY: the symbol is an `unsigned int` that glibc changes atomically.
    unsafe {
        let count = libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr());
        libc::dlerror();
        count.cast::<AtomicU32>().as_ref()
    }
}

/// Counts a thread again before it ends, since glibc then takes it off.
struct Recount(&'static AtomicU32);

impl Drop for Recount {
    fn drop(&mut self) {
        // At 0 the process is exiting already, and this thread must not do so too.
        if self.0.fetch_add(1, SeqCst) == 0 {
            self.0.fetch_add(1, SeqCst);
        }
    }
}
