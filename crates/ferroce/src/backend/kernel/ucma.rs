//! An open `/dev/infiniband/rdma_cm`: one event channel, and the commands on its ids.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use ferroce_host::descriptor::Descriptor;
use ferroce_types::cm::PortSpace;
use ferroce_types::{Errno, Error, QpType, Result, ensure, error};
use ferroce_wire::ucma::{self, AddressReply, Command, Query};
use rustix::fs::{Mode, OFlags};

const DEVICE: &str = "/dev/infiniband/rdma_cm";
const VERSION: &str = "/sys/class/misc/rdma_cm/abi_version";

pub struct Ucma(Descriptor);

impl Ucma {
    pub fn open() -> Result<Self> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let opened = Descriptor::open(|| rustix::fs::open(DEVICE, flags, Mode::empty()));
        opened.map(Self).map_err(|error| match error {
            rustix::io::Errno::NOENT => {
                error!(ENODEV, "{DEVICE} is missing: load the kernel module rdma_ucm")
            }
            _ => Error::system(format_args!("cannot open {DEVICE}"), error),
        })
    }

    /// Whether the kernel has QUERY, and with it the other commands that take any address.
    pub fn has_query(&self) -> Result<bool> {
        let version =
            std::fs::read_to_string(VERSION).ok().and_then(|text| text.trim().parse().ok());
        let version = version.unwrap_or(ucma::ABI_VERSION);
        ensure!(version == ucma::ABI_VERSION, ENODEV, "the kernel's rdma_cm has ABI {version}");
        let id =
            self.ask(Command::CreateId { uid: 0, space: PortSpace::Tcp, qp_type: QpType::Rc })?;
        let answer =
            self.call(Command::Query { id, query: Query::Address }, &mut { AddressReply::BLANK });
        self.ask(Command::DestroyId { id })?;
        match answer {
            Err(error) if matches!(error.errno(), Errno::EINVAL | Errno::ENOSYS) => Ok(false),
            answer => answer.map(|()| true),
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    /// Runs a command that has no reply.
    pub fn tell(&self, command: Command<'_>) -> Result<()> {
        self.call(command, &mut [])
    }

    /// Runs a command whose reply is one number.
    pub fn ask(&self, command: Command<'_>) -> Result<u32> {
        let mut reply = [0; 4];
        self.call(command, &mut reply).map(|()| u32::from_ne_bytes(reply))
    }

    pub fn call(&self, command: Command<'_>, reply: &mut [u8]) -> Result<()> {
        ensure!(!self.0.is_inherited(), EBADF, "{}", crate::sync::INHERITED);
        let (address, size) = (reply.as_mut_ptr().expose_provenance() as u64, reply.len() as u16);
        let bytes = command.emit(address, size).map_err(|error| error!(EINVAL, "{error}"))?;
        let name = command.code().1;
        let written = loop {
            // SAFETY: the kernel writes at most `size` bytes at `address`, and reads only what the
            // command borrows, all before the call returns.
            let count =
                unsafe { libc::write(self.0.as_raw_fd(), bytes.as_ptr().cast(), bytes.len()) };
            match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
                Ok(written) => break written,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    return Err(Error::system(format_args!("the kernel refused {name}"), error));
                }
            }
        };
        ensure!(written == bytes.len(), EPROTO, "the kernel took {written} bytes of {name}");
        Ok(())
    }
}

impl AsFd for Ucma {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A reply that cannot be trusted.
pub fn malformed(error: ucma::Error) -> Error {
    error!(EPROTO, "the kernel's reply is malformed: {error}")
}
