//! Questions to the kernel over a netlink socket.

use ferroce_types::Result;
use ferroce_wire::netlink::{Request, messages, word};
use rustix::buffer::spare_capacity;
use rustix::io::{self, Errno};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};

use crate::descriptor::Descriptor;
use crate::namespace::Namespace;

/// The kernel fills datagrams up to this size, and makes larger ones only for one large message.
const BUFFER_SIZE: usize = 32 << 10;
const DUMP_ATTEMPTS: u32 = 8;

/// A socket for questions. The kernel answers within the system calls, so it never waits.
#[derive(Debug)]
pub struct Socket {
    descriptor: Descriptor,
    sequence: u32,
}

impl Socket {
    /// `None` is the routing protocol.
    pub fn open(namespace: &Namespace, protocol: Option<Protocol>) -> Result<Self> {
        let descriptor = namespace.socket(AddressFamily::NETLINK, SocketType::RAW, protocol)?;
        Ok(Self { descriptor, sequence: 0 })
    }

    /// What `read` makes of the body of each reply. Repeats a dump that a change interrupted.
    pub fn ask<T>(
        &mut self,
        request: &Request,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut answers = Vec::new();
        for _ in 0..DUMP_ATTEMPTS {
            answers.clear();
            if self.exchange(request, |body| answers.extend(read(body)))? {
                break;
            }
        }
        Ok(answers)
    }

    /// Returns whether the replies are consistent with each other.
    fn exchange(&mut self, request: &Request, mut sink: impl FnMut(&[u8])) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        let (bytes, kernel) = (request.emit(self.sequence), SocketAddrNetlink::new(0, 0));
        rustix::net::sendto(&self.descriptor, &bytes, SendFlags::empty(), &kernel)?;

        let mut buffer = Vec::new();
        let mut consistent = true;
        loop {
            receive(&self.descriptor, &mut buffer)?;
            for message in messages(&buffer).filter(|message| message.sequence == self.sequence) {
                consistent &= message.flags & libc::NLM_F_DUMP_INTR == 0;
                if matches!(message.kind, libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match word(message.body, 0).unwrap_or(0) as i32 {
                        status @ -4095..0 => Err(Errno::from_raw_os_error(-status)),
                        _ => Ok(consistent),
                    };
                }
                sink(message.body);
                if message.flags & libc::NLM_F_MULTI == 0 {
                    return Ok(true);
                }
            }
        }
    }
}

/// Makes `buffer` the next datagram, whatever its size.
pub fn receive(socket: &Descriptor, buffer: &mut Vec<u8>) -> io::Result<()> {
    let (_, length) = rustix::net::recv(socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::TRUNC)?;
    buffer.clear();
    buffer.reserve(length.max(BUFFER_SIZE));
    rustix::net::recv(socket, spare_capacity(buffer), RecvFlags::empty()).map(drop)
}
