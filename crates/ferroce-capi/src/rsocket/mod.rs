//! rsockets: the `r*` and `repoll_*` functions of librdmacm.

use ferroce_types::bail;

use crate::call;

macro_rules! absent {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> isize {
            call::count(|| bail!(ENOSYS, "rsockets are not supported"))
        }
    )*};
}

absent! {
    raccept rbind rclose rconnect repoll_create repoll_ctl repoll_wait rfcntl rgetpeername
    rgetsockname rgetsockopt riomap riounmap riowrite rlisten rpoll rread rreadv rrecv rrecvfrom
    rrecvmsg rselect rsend rsendmsg rsendto rsetsockopt rshutdown rsocket rwrite rwritev
}
