//! The verbs objects and the memory of one stream.

use ferroce::cm::Id;
use ferroce::verbs::{
    Access, CompletionQueue, MemoryRegion, QpOptions, QpType, QueuePair, RemoteMemory, SendRequest,
    SharedMemory, Sink, Source,
};

use super::ring::{Ring, span_of};
use super::{Result, Settings};
use crate::protocol::{ByteOrder, Hello, Mapping, Message, Span, Staging, TARGETS};

/// The identifier of every receive. Sends have their place in the staging ring.
pub const RECEIVE: u64 = 1 << 62;
/// Receives beyond the credits, for the messages that cost none.
const SPARE_RECEIVES: u32 = 16;

/// Each stream has a protection domain of its own, so a peer reaches no other stream's memory.
pub struct Queues {
    pub queue_pair: QueuePair,
    pub completions: CompletionQueue,
    pub incoming: Ring,
    pub outgoing: Ring,
    table: SharedMemory,
    table_region: MemoryRegion,
    pub staging: Staging,
    /// What the device granted.
    pub settings: Settings,
}

impl Queues {
    /// For an id whose route is known.
    pub fn new(id: &Id, wanted: Settings) -> Result<Self> {
        let (context, mut settings) = (id.context()?, wanted.rounded());
        let most = context.attributes().max_work_requests.saturating_sub(SPARE_RECEIVES);
        settings.send_requests = settings.send_requests.min(most);
        settings.receive_requests = settings.receive_requests.min(most);
        let sends = settings.send_requests + Staging::RESERVE;
        let receives = settings.receive_requests + SPARE_RECEIVES;

        let domain = context.create_domain()?;
        let completions = context.create_completion_queue(sends + receives)?;
        let options = QpOptions::new(QpType::Rc, &completions)
            .send_requests(sends)
            .receive_requests(receives)
            .inline_bytes(settings.inline_bytes);
        let queue_pair = domain.create_queue_pair(&options)?;
        id.attach_queue_pair(&queue_pair, Access::REMOTE_WRITE)?;
        settings.inline_bytes = queue_pair.capacity().inline_bytes;

        let table = SharedMemory::new(mapping_offset(settings.mappings))?;
        let queues = Self {
            incoming: Ring::new(&domain, settings.receive_bytes, Access::REMOTE_WRITE)?,
            outgoing: Ring::new(&domain, settings.send_bytes, Access::empty())?,
            table_region: domain.register(&table, Access::REMOTE_WRITE)?,
            staging: Staging::new(settings.send_bytes as usize, settings.send_requests),
            table,
            queue_pair,
            completions,
            settings,
        };
        (0..receives).try_for_each(|_| queues.post_receive())?;
        Ok(queues)
    }

    pub fn hello(&self) -> Hello {
        Hello {
            order: ByteOrder::NATIVE,
            credits: self.settings.receive_requests as u16,
            mappings: self.settings.mappings as u16,
            table: span_of(&self.table_region).part(0, TARGETS as u32),
            target: self.incoming.span().part(0, self.settings.receive_bytes / 2),
        }
    }

    pub fn target(&self, index: usize) -> Result<Span> {
        let mut bytes = [0; Span::BYTES];
        self.table.read(index * Span::BYTES, &mut bytes)?;
        Ok(Span::parse(&bytes, ByteOrder::NATIVE))
    }

    pub fn mapping(&self, index: u32) -> Result<Mapping> {
        let mut bytes = [0; Mapping::BYTES];
        self.table.read(mapping_offset(index), &mut bytes)?;
        Ok(Mapping::parse(&bytes, ByteOrder::NATIVE))
    }

    #[inline]
    pub fn post_receive(&self) -> Result<()> {
        Ok(self.queue_pair.post_receive(RECEIVE, Sink::empty())?)
    }

    /// Writes `bytes` to the peer. Those too many to go inline must fit the staging ring's room.
    #[inline]
    pub fn post(&mut self, bytes: &[u8], to: Span, message: Option<Message>) -> Result<()> {
        let fits_inline = bytes.len() <= self.settings.inline_bytes as usize;
        let source: Source<'_> = match fits_inline && !self.staging.wants(bytes.len()) {
            true => bytes.into(),
            false => self.outgoing.write(self.staging.fill(bytes.len()), bytes)?.into(),
        };
        let remote = RemoteMemory::new(to.address, to.length.into(), to.key);
        let request = match message {
            Some(message) => SendRequest::write_with_immediate(source, remote, message.emit()),
            None => SendRequest::write(source, remote),
        };
        Ok(self.queue_pair.post_send(request.id(self.staging.begin(message)))?)
    }
}

fn mapping_offset(index: u32) -> usize {
    TARGETS * Span::BYTES + index as usize * Mapping::BYTES
}
