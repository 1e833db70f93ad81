//! The settings of a listener, a connection or a datagram endpoint.

use std::time::Duration;

use ferroce_host::instruments::check;

use super::terms::Terms;
use crate::backend::kernel::locked_memory_limit;
use crate::cm::{EventChannel, Id, PortSpace};
use crate::error::require;
use crate::macros::setters;
use crate::verbs::{ProtectionDomain, QpType};
use crate::{Address, Backend, BackendKind, Result};

/// By default, so many connections fit the limit on locked memory.
const CONNECTIONS: u64 = 200;

/// Settings for the `_with` constructors. A listener passes them on to its connections.
///
/// ```no_run
/// use std::time::Duration;
///
/// use ferroce::{Backend, Connection, Options};
///
/// let options = Options::new()
///     .backend(Backend::software()?)
///     .private_data(b"version 2")
///     .max_message(1 << 20)
///     .connect_timeout(Duration::from_secs(1));
/// let connection = Connection::connect_with("server:7471", &options)?;
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Options {
    backend: Option<Backend>,
    space: Option<PortSpace>,
    domain: Option<ProtectionDomain>,
    type_of_service: Option<u8>,
    registered_memory: Option<usize>,
    pub(crate) plain: bool,
    pub(crate) private_data: Vec<u8>,
    pub(crate) source: Option<Address>,
    pub(crate) connect_timeout: Duration,
    pub(crate) backlog: u32,
    pub(crate) max_message: usize,
    pub(crate) queue_depth: u32,
    pub(crate) spin: Duration,
    pub(crate) linger: Duration,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            backend: None,
            space: None,
            domain: None,
            type_of_service: None,
            registered_memory: None,
            plain: false,
            private_data: Vec::new(),
            source: None,
            connect_timeout: Duration::from_secs(15),
            backlog: 0,
            max_message: 64 << 10,
            queue_depth: 16,
            spin: ferroce_host::SPIN,
            linger: Duration::from_secs(5),
        }
    }

    setters! {
        /// The back end, in place of [`Backend::for_address`].
        backend(backend: Backend) => backend = Some(backend);
        /// The port space. The default is TCP's for connections, and UDP's for datagrams.
        port_space(space: PortSpace) => space = Some(space);
        /// Bytes for the peer's program: up to 56 from a client and 196 from a listener. A
        /// datagram endpoint answers lookups with up to 136.
        private_data(bytes: impl AsRef<[u8]>) => private_data = bytes.as_ref().to_vec();
        /// The local address to connect from, in place of the routing table's choice.
        source(address: impl Into<Address>) => source = Some(address.into());
        /// How long to try to connect to an address, look one up or join a group. The default is
        /// 15 s, which allows for three lost requests.
        connect_timeout(timeout: Duration) => connect_timeout = timeout;
        /// Requests that may wait for a listener. The default, 0, is the most there can be.
        backlog(requests: u32) => backlog = requests;
        /// The size of the largest message in either direction. The default is 64 KiB. Above 8 MiB
        /// it is rounded up to a multiple of 512.
        ///
        /// Two ferroce ends keep to the smaller of theirs. With another peer, a message that is too
        /// large for its receiver ends the connection.
        max_message(bytes: usize) => max_message = Terms::rounded(bytes.min(usize::MAX / 2));
        /// Messages that the program may hold. Twice as many can be on their way to it before their
        /// sender waits. The default is 16.
        queue_depth(messages: u32) => queue_depth = messages;
        /// About how many bytes a connection may register for its messages. If a buffer for each is
        /// more, it is *lean*: it copies messages in pieces through a few small buffers, with the
        /// help of a thread.
        ///
        /// By default there is no limit, except on the kernel back end under a limit on locked
        /// memory, where it is a 200th of that.
        registered_memory(bytes: usize) => registered_memory = Some(bytes);
        /// Treats a ferroce peer as any other program: no vendor options are offered, and nothing is
        /// added to messages. That gives up flow control, half-close and the proof of a clean end.
        plain(plain: bool) => plain = plain;
        /// How long a call polls before it sleeps. The default is 50 µs; zero saves the most CPU.
        /// While waits keep outlasting it, only a few of them poll.
        spin(duration: Duration) => spin = duration;
        /// How long closing or dropping waits for what was sent to arrive. The default is 5 s.
        linger(duration: Duration) => linger = duration;
        /// The IP type of service of the packets.
        type_of_service(service: u8) => type_of_service = Some(service);
        /// A domain for all connections, in place of one each, so that they share buffers and
        /// regions. Each peer can then reach every region whose key it learns or guesses. This
        /// chooses the back end too.
        domain(domain: ProtectionDomain) => domain = Some(domain);
    }

    /// The same, with the sizes checked, and the back end decided unless the address is to.
    pub(crate) fn settled(&self) -> Result<Self> {
        let (bytes, depth) = (self.max_message, self.queue_depth);
        require!(
            (1..=1 << 31).contains(&bytes),
            "max_message must be 1 byte to 2 GiB, not {bytes}"
        );
        require!((1..=1 << 15).contains(&depth), "queue_depth must be 1 to 32768, not {depth}");
        let of_domain = self.domain.as_ref().map(|domain| domain.context().device().backend());
        let chosen = of_domain.or(self.backend.as_ref()).cloned();
        Ok(Self { backend: chosen.map_or_else(Backend::named, |it| Ok(Some(it)))?, ..self.clone() })
    }

    pub(super) fn has_backend(&self) -> bool {
        self.backend.is_some()
    }

    /// The bytes that a connection may register.
    pub(super) fn budget(&self, backend: &Backend) -> usize {
        self.registered_memory.unwrap_or_else(|| {
            let limit = match backend.kind() {
                BackendKind::Kernel => locked_memory_limit(),
                BackendKind::Software => check::locked_memory_limit(),
            };
            limit.map_or(usize::MAX, |limit| (limit / CONNECTIONS) as usize)
        })
    }

    /// A new id for `address`, on a channel of its own.
    pub(crate) fn create_id(
        &self,
        qp_type: QpType,
        address: Address,
    ) -> Result<(EventChannel, Id)> {
        let (usual, service) = match qp_type {
            QpType::Ud => (PortSpace::Udp, "datagrams"),
            _ => (PortSpace::Tcp, "connections"),
        };
        let backend = self.backend.clone().map_or_else(|| Backend::for_address(address), Ok)?;
        let (space, events) = (self.space.unwrap_or(usual), EventChannel::new(&backend)?);
        let id = events.create_typed_id(space, qp_type)?;
        require!(id.qp_type() == qp_type, "the {space:?} port space does not carry {service}");
        if let Some(service) = self.type_of_service {
            id.set_type_of_service(service)?;
        }
        Ok((events, id))
    }

    /// The domain for an id that has a device.
    pub(crate) fn domain_for(&self, id: &Id) -> Result<ProtectionDomain> {
        let Some(domain) = &self.domain else { return id.context()?.create_domain() };
        let (ours, its) = (domain.context().device(), id.device()?);
        require!(
            *ours == its,
            "the domain is on {}, and the address on {}",
            ours.name(),
            its.name()
        );
        Ok(domain.clone())
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
