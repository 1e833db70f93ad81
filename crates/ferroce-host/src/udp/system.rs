//! The socket calls that rustix lacks.
//!
//! They bypass the C library's wrappers, in which a thread can be cancelled while it holds our
//! locks, and they leave the program's `errno` alone.

use std::mem::{self, MaybeUninit};
use std::os::fd::AsRawFd;

use libc::c_int;
use rustix::io;

use crate::descriptor::Descriptor;
use crate::system_call::checked;
pub use crate::system_call::set_option;

/// The most datagrams that one call sends.
pub const MAX_SENDS: usize = 32;
/// The most datagrams that one call receives. Their bytes should fit the processor's cache.
pub const MAX_RECEIVES: usize = 8;
/// Room for the largest datagram, or for packets that the kernel has merged.
pub const SLOT_SIZE: usize = 1 << 16;

/// A datagram to send.
pub struct Outgoing<'a> {
    pub address: &'a [u8],
    pub control: &'a [u8],
    pub bytes: &'a [u8],
}

/// What came with a received datagram.
#[derive(Clone, Copy)]
pub struct Ancillary {
    pub address: [u8; size_of::<libc::sockaddr_in6>()],
    control: [u8; 192],
    control_length: usize,
    pub length: usize,
}

impl Ancillary {
    pub const EMPTY: Self = Self { address: [0; _], control: [0; _], control_length: 0, length: 0 };

    pub fn control(&self) -> &[u8] {
        &self.control[..self.control_length]
    }
}

/// Sends up to [`MAX_SENDS`] datagrams and returns how many went. An error is the first one's.
pub fn send<'a>(
    socket: &Descriptor,
    datagrams: impl Iterator<Item = Outgoing<'a>>,
) -> io::Result<usize> {
    let mut vectors = [const { MaybeUninit::uninit() }; MAX_SENDS];
    let mut headers = [const { MaybeUninit::uninit() }; MAX_SENDS];
    let mut count = 0;
    for ((vector, header), datagram) in vectors.iter_mut().zip(&mut headers).zip(datagrams) {
        let [address, control, bytes] = [datagram.address, datagram.control, datagram.bytes]
            .map(|part| std::ptr::from_ref(part).cast_mut());
        header.write(message_header(address, control, vector.write(io_vector(bytes))));
        count += 1;
    }
    // SAFETY: the first `count` headers are filled in, and point to slices that outlive the call.
    // The kernel only reads those.
    checked(|| unsafe {
        libc::syscall(libc::SYS_sendmmsg, socket.as_raw_fd(), headers.as_mut_ptr(), count, 0)
    })
}

/// Receives one datagram into each [`SLOT_SIZE`] bytes of `buffer`, and returns how many came.
pub fn receive(
    socket: &Descriptor,
    buffer: &mut [u8],
    ancillaries: &mut [Ancillary; MAX_RECEIVES],
) -> io::Result<usize> {
    let mut vectors = [const { MaybeUninit::uninit() }; MAX_RECEIVES];
    let mut places = vectors.iter_mut().zip(buffer.chunks_exact_mut(SLOT_SIZE));
    let mut headers = ancillaries.each_mut().map(|ancillary| {
        let (vector, slot) = places.next().expect("the buffer has a slot for each ancillary");
        let vector = vector.write(io_vector(slot));
        message_header(&raw mut ancillary.address, &raw mut ancillary.control, vector)
    });
    // SAFETY: each header points to memory of the stated size that we borrow exclusively.
    let count = checked(|| unsafe {
        let (raw, no_timeout) = (socket.as_raw_fd(), std::ptr::null::<libc::timespec>());
        libc::syscall(libc::SYS_recvmmsg, raw, headers.as_mut_ptr(), MAX_RECEIVES, 0, no_timeout)
    })?;
    for (ancillary, header) in ancillaries.iter_mut().zip(&headers).take(count) {
        ancillary.length = header.msg_len as usize;
        ancillary.control_length = header.msg_hdr.msg_controllen as _;
    }
    Ok(count)
}

/// As [`receive`], for one datagram. That spares the kernel a look for a second.
pub fn receive_one(
    socket: &Descriptor,
    slot: &mut [u8],
    ancillary: &mut Ancillary,
    flags: c_int,
) -> io::Result<usize> {
    let mut vector = io_vector(slot);
    let mut header =
        message_header(&raw mut ancillary.address, &raw mut ancillary.control, &mut vector).msg_hdr;
    // SAFETY: the header points to memory of the stated size that we borrow exclusively.
    ancillary.length = checked(|| unsafe {
        libc::syscall(libc::SYS_recvmsg, socket.as_raw_fd(), &raw mut header, flags)
    })?;
    ancillary.control_length = header.msg_controllen as _;
    Ok(1)
}

/// Sets a socket option that is a number.
pub fn set_number(socket: &Descriptor, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    set_option(socket, level, name, &value.to_ne_bytes())
}

/// Makes `program` choose among the sockets that share this one's port.
pub fn steer_with(socket: &Descriptor, program: &[libc::sock_filter]) -> io::Result<()> {
    /// `sock_fprog` with its padding spelled out, or Valgrind would report that.
    #[repr(C)]
    struct Description([u16; size_of::<usize>() / 2], *const libc::sock_filter);
    let mut length = [0; _];
    length[0] = program.len() as u16;
    let program = Description(length, program.as_ptr());
    // SAFETY: the kernel reads the description, and at most as many instructions as there are.
    let status = checked(|| unsafe {
        let (value, size) = ((&raw const program).cast(), size_of_val(&program) as _);
        let name = libc::SO_ATTACH_REUSEPORT_CBPF;
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value, size).into()
    });
    status.map(drop)
}

/// How many datagrams the kernel has dropped at this socket, mostly for lack of room.
pub fn dropped(socket: &Descriptor) -> io::Result<u32> {
    let mut values = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut size = size_of_val(&values) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes of `values`.
    checked(|| unsafe {
        let (raw, value) = (socket.as_raw_fd(), values.as_mut_ptr().cast());
        libc::getsockopt(raw, libc::SOL_SOCKET, libc::SO_MEMINFO, value, &mut size).into()
    })?;
    Ok(values[libc::SK_MEMINFO_DROPS as usize])
}

fn io_vector(bytes: *mut [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.cast(), iov_len: bytes.len() }
}

fn message_header(
    address: *mut [u8],
    control: *mut [u8],
    vector: *mut libc::iovec,
) -> libc::mmsghdr {
    // SAFETY: it holds only numbers and raw pointers.
    let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
    header.msg_hdr.msg_name = address.cast();
    header.msg_hdr.msg_namelen = address.len() as _;
    header.msg_hdr.msg_iov = vector;
    header.msg_hdr.msg_iovlen = 1;
    header.msg_hdr.msg_control = control.cast();
    header.msg_hdr.msg_controllen = control.len() as _;
    header
}
