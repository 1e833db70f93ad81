//! The commands. GET_OPTION is left out, because no kernel implements it.

use std::net::SocketAddr;

use ferroce_types::cm::{Address, ConnectionParameters, Ece, PortSpace};
use ferroce_types::{AsyncEventKind, QpState, QpType};

use super::Error;
use super::address::{self, IP_STORAGE, STORAGE};
use super::cursor::Writer;

const PRIVATE_DATA: usize = 256;
const PARAMETERS: usize = PRIVATE_DATA + 16;

/// What one end says in CONNECT or ACCEPT.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offer<'a> {
    /// Depths, retry counts and the queue pair.
    pub parameters: ConnectionParameters,
    /// For the peer's program.
    pub private_data: &'a [u8],
    /// Vendor options.
    pub ece: Ece,
}

/// What QUERY asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// Both addresses as the program gave them, and the device.
    Address = 0,
    /// The path records.
    Path = 1,
    /// Both addresses as `sockaddr_ib`.
    Gid = 2,
}

/// What SET_OPTION sets, and the value that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdOption {
    /// One byte.
    TypeOfService,
    /// An `int`.
    ReuseAddress,
    /// An `int`.
    FamilyOnly,
    /// One byte.
    AckTimeout,
    /// What [`emit_path`](super::emit_path) gives.
    Path,
}

/// One write to the device. `id` is the kernel's handle; events hand `uid` back.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are those of the kernel's structs")]
pub enum Command<'a> {
    /// Makes an id. The reply is its handle.
    CreateId { uid: u64, space: PortSpace, qp_type: QpType },
    /// Destroys an id. The reply is the number of its events that were read.
    DestroyId { id: u32 },
    /// Binds, on kernels without [`Bind`](Self::Bind).
    BindIp { id: u32, address: SocketAddr },
    /// Resolves, on kernels without [`ResolveAddress`](Self::ResolveAddress).
    ResolveIp { id: u32, source: Option<SocketAddr>, destination: SocketAddr, timeout_ms: u32 },
    /// Finds a path.
    ResolveRoute { id: u32, timeout_ms: u32 },
    /// Asks for a [`RouteReply`](super::RouteReply), on kernels without [`Query`](Self::Query).
    QueryRoute { id: u32 },
    /// Sends a REQ or SIDR_REQ.
    Connect { id: u32, offer: Offer<'a> },
    /// Starts to take requests.
    Listen { id: u32, backlog: u32 },
    /// With an offer, answers a request. Without one, confirms a reply.
    Accept { id: u32, uid: u64, offer: Option<Offer<'a>> },
    /// Refuses a request or a reply. A `reason` of 0 means "consumer defined".
    Reject { id: u32, reason: u8, private_data: &'a [u8] },
    /// Sends a DREQ or DREP.
    Disconnect { id: u32 },
    /// Asks for the attributes that take a queue pair to `state`.
    InitQpAttributes { id: u32, state: QpState },
    /// Asks for an [`EventReply`](super::EventReply).
    GetEvent,
    /// Sets an option. The kernel reads `value` during the write.
    SetOption { id: u32, option: IdOption, value: &'a [u8] },
    /// Passes on a queue pair's event.
    Notify { id: u32, event: AsyncEventKind },
    /// Joins, on kernels without [`JoinMulticast`](Self::JoinMulticast).
    JoinIpMulticast { id: u32, uid: u64, group: SocketAddr },
    /// Leaves a group, by the handle that joining gave.
    LeaveMulticast { membership: u32 },
    /// Written to an id's new channel, with the descriptor of its old one.
    MigrateId { id: u32, old_descriptor: u32 },
    /// Asks for an [`AddressReply`](super::AddressReply) or for paths.
    Query { id: u32, query: Query },
    /// Binds to an address of any family.
    Bind { id: u32, address: Address },
    /// Finds the device and source address for a destination of any family.
    ResolveAddress { id: u32, source: Option<Address>, destination: Address, timeout_ms: u32 },
    /// Joins a group of any family. The reply is the membership's handle.
    JoinMulticast { id: u32, uid: u64, group: Address, send_only: bool },
    /// Asks the subnet administrator for a service. Newer than Linux 6.12.
    ResolveIbService { id: u32, service_id: Option<u64>, name: Option<&'a [u8; 64]> },
    /// Queues an event on the id's channel. Newer than Linux 6.12.
    WriteEvent { id: u32, event: u32, status: i32, argument: u64 },
}

impl Command<'_> {
    /// The command's number and its name in the kernel's header.
    pub fn code(&self) -> (u32, &'static str) {
        match self {
            Self::CreateId { .. } => (0, "CREATE_ID"),
            Self::DestroyId { .. } => (1, "DESTROY_ID"),
            Self::BindIp { .. } => (2, "BIND_IP"),
            Self::ResolveIp { .. } => (3, "RESOLVE_IP"),
            Self::ResolveRoute { .. } => (4, "RESOLVE_ROUTE"),
            Self::QueryRoute { .. } => (5, "QUERY_ROUTE"),
            Self::Connect { .. } => (6, "CONNECT"),
            Self::Listen { .. } => (7, "LISTEN"),
            Self::Accept { .. } => (8, "ACCEPT"),
            Self::Reject { .. } => (9, "REJECT"),
            Self::Disconnect { .. } => (10, "DISCONNECT"),
            Self::InitQpAttributes { .. } => (11, "INIT_QP_ATTR"),
            Self::GetEvent => (12, "GET_EVENT"),
            Self::SetOption { .. } => (14, "SET_OPTION"),
            Self::Notify { .. } => (15, "NOTIFY"),
            Self::JoinIpMulticast { .. } => (16, "JOIN_IP_MCAST"),
            Self::LeaveMulticast { .. } => (17, "LEAVE_MCAST"),
            Self::MigrateId { .. } => (18, "MIGRATE_ID"),
            Self::Query { .. } => (19, "QUERY"),
            Self::Bind { .. } => (20, "BIND"),
            Self::ResolveAddress { .. } => (21, "RESOLVE_ADDR"),
            Self::JoinMulticast { .. } => (22, "JOIN_MCAST"),
            Self::ResolveIbService { .. } => (23, "RESOLVE_IB_SERVICE"),
            Self::WriteEvent { .. } => (24, "WRITE_CM_EVENT"),
        }
    }

    /// The bytes to write, for a reply of at most `reply_size` bytes at the address `reply`.
    pub fn emit(&self, reply: u64, reply_size: u16) -> Result<Vec<u8>, Error> {
        let mut body = Writer::default();
        self.emit_body(&mut body, reply)?;
        let mut out = Writer::default();
        out.u32(self.code().0).u16(body.0.len() as u16).u16(reply_size).bytes(&body.0);
        Ok(out.0)
    }

    fn emit_body(&self, out: &mut Writer, reply: u64) -> Result<(), Error> {
        let ip = |address: Option<SocketAddr>| address::emit(address.map(Address::Ip));
        match *self {
            Self::CreateId { uid, space, qp_type } => {
                out.u64(uid).u64(reply).u16(space.raw()).padded(&[qp_type.raw() as u8], 6)
            }
            Self::DestroyId { id } | Self::QueryRoute { id } => out.u64(reply).u32(id).zeros(4),
            Self::BindIp { id, address } => {
                out.u64(reply).padded(&ip(Some(address)), IP_STORAGE).u32(id)
            }
            Self::ResolveIp { id, source, destination, timeout_ms } => {
                out.padded(&ip(source), IP_STORAGE).padded(&ip(Some(destination)), IP_STORAGE);
                out.u32(id).u32(timeout_ms)
            }
            Self::ResolveRoute { id, timeout_ms } => out.u32(id).u32(timeout_ms),
            Self::Connect { id, offer } => emit_offer(out, id, Some(offer))?,
            Self::Listen { id, backlog } => out.u32(id).u32(backlog),
            Self::Accept { id, uid, offer } => emit_offer(out.u64(uid), id, offer)?,
            Self::Reject { id, reason, private_data } => {
                out.u32(id).bytes(&[length(private_data)?, reason, 0, 0]);
                out.padded(private_data, PRIVATE_DATA)
            }
            Self::Disconnect { id } => out.u32(id),
            Self::InitQpAttributes { id, state } => out.u64(reply).u32(id).u32(state.raw()),
            Self::GetEvent => out.u64(reply),
            Self::SetOption { id, option, value } => {
                let (level, name) = match option {
                    IdOption::TypeOfService => (0, 0),
                    IdOption::ReuseAddress => (0, 1),
                    IdOption::FamilyOnly => (0, 2),
                    IdOption::AckTimeout => (0, 3),
                    IdOption::Path => (1, 1),
                };
                out.u64(value.as_ptr().expose_provenance() as u64);
                out.u32(id).u32(level).u32(name).u32(value.len() as u32)
            }
            Self::Notify { id, event } => out.u32(id).u32(event.raw()),
            Self::JoinIpMulticast { id, uid, group } => {
                out.u64(reply).u64(uid).padded(&ip(Some(group)), IP_STORAGE).u32(id)
            }
            Self::LeaveMulticast { membership } => out.u64(reply).u32(membership).zeros(4),
            Self::MigrateId { id, old_descriptor } => out.u64(reply).u32(id).u32(old_descriptor),
            Self::Query { id, query } => out.u64(reply).u32(id).u32(query as u32),
            Self::Bind { id, address } => {
                let address = address::emit(Some(address));
                out.u32(id).u16(address.len() as u16).zeros(2).padded(&address, STORAGE)
            }
            Self::ResolveAddress { id, source, destination, timeout_ms } => {
                let (from, to) = (address::emit(source), address::emit(Some(destination)));
                out.u32(id).u32(timeout_ms).u16(from.len() as u16).u16(to.len() as u16).zeros(4);
                out.padded(&from, STORAGE).padded(&to, STORAGE)
            }
            Self::JoinMulticast { id, uid, group, send_only } => {
                let group = address::emit(Some(group));
                out.u64(reply).u64(uid).u32(id).u16(group.len() as u16).u16(send_only.into());
                out.padded(&group, STORAGE)
            }
            Self::ResolveIbService { id, service_id, name } => {
                let flags = u32::from(service_id.is_some()) | u32::from(name.is_some()) << 1;
                out.u32(id).zeros(4).u64(service_id.unwrap_or(0));
                out.bytes(name.unwrap_or(&[0; 64])).u32(flags).zeros(4)
            }
            Self::WriteEvent { id, event, status, argument } => {
                out.u32(id).zeros(4).u32(event).u32(status as u32).u64(argument).zeros(296)
            }
        };
        Ok(())
    }
}

fn emit_offer<'w>(
    out: &'w mut Writer,
    id: u32,
    offer: Option<Offer<'_>>,
) -> Result<&'w mut Writer, Error> {
    let Some(Offer { parameters, private_data, ece }) = offer else {
        return Ok(out.zeros(PARAMETERS).u32(id).zeros(12));
    };
    let (length, valid) = (length(private_data)?, 1);
    out.u32(parameters.qp_number).zeros(4).padded(private_data, PRIVATE_DATA).bytes(&[
        length,
        parameters.shared_receive_queue.into(),
        parameters.responder_resources,
        parameters.initiator_depth,
        parameters.flow_control.into(),
        parameters.retry_count,
        parameters.rnr_retry_count,
        valid,
    ]);
    Ok(out.u32(id).zeros(4).u32(ece.vendor_id).u32(ece.options))
}

fn length(private_data: &[u8]) -> Result<u8, Error> {
    u8::try_from(private_data.len()).map_err(|_| Error::PrivateData(private_data.len()))
}
