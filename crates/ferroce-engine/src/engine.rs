//! The root of one process's state on one host.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, RwLock, Weak};

use ferroce_subnet::Subnet;
use ferroce_transport::KeyTable;
use ferroce_types::{Result, ensure};
use ferroce_wire::{Header, MANAGEMENT_QKEY, MANAGEMENT_QP, Service};
use rustc_hash::FxHashMap;

use crate::blocks::Blocks;
use crate::completion_channel::WatchedChannels;
use crate::devices::Devices;
use crate::instruments::Instruments;
use crate::multicast::Groups;
use crate::remote::{Addressee, Remotes};
use crate::timers::Timers;
use crate::xrc::XrcDomains;
use crate::{
    Context, Device, DropCause, Drops, Flow, Link, Origin, Parcel, Platform, QueuePair, cm, lock,
    read,
};

/// One process's software devices in one network namespace.
pub struct Engine<P: Platform> {
    platform: P,
    subnet: Option<Arc<Subnet>>,
    pub(crate) cm: cm::Manager<P>,
    pub(crate) keys: KeyTable<P::Memory>,
    pub(crate) blocks: Blocks<P>,
    pub(crate) groups: Groups<P>,
    pub(crate) timers: Timers,
    pub(crate) watched_channels: WatchedChannels<P>,
    pub(crate) xrc_domains: XrcDomains<P>,
    pub(crate) queue_pairs: RwLock<FxHashMap<u32, Arc<QueuePair<P>>>>,
    pub(crate) devices: RwLock<Devices>,
    pub(crate) instruments: Instruments<P>,
    pub(crate) contexts: Mutex<Vec<Weak<Context<P>>>>,
    pub(crate) remotes: Remotes<P>,
    next_handle: AtomicU32,
    drops: Drops,
}

impl<P: Platform> Engine<P> {
    /// An engine with no devices yet: give it [interfaces](Self::set_interfaces).
    pub fn new(platform: P) -> Self {
        Self {
            platform,
            subnet: None,
            cm: cm::Manager::default(),
            keys: KeyTable::default(),
            blocks: Blocks::default(),
            groups: Groups::default(),
            timers: Timers::default(),
            watched_channels: WatchedChannels::default(),
            xrc_domains: XrcDomains::default(),
            queue_pairs: RwLock::default(),
            devices: RwLock::default(),
            instruments: Instruments::default(),
            contexts: Mutex::default(),
            remotes: Remotes::default(),
            next_handle: 1.into(),
            drops: Drops::default(),
        }
    }

    /// Puts the ports of a new engine on an InfiniBand subnet, or with `None` on RoCE.
    pub fn with_subnet(self, subnet: Option<Subnet>) -> Self {
        Self { subnet: subnet.map(Arc::new), ..self }
    }

    /// The InfiniBand subnet that its ports are on. `None` for RoCE.
    #[inline]
    pub fn subnet(&self) -> Option<&Arc<Subnet>> {
        self.subnet.as_ref()
    }

    /// The world that it runs in.
    #[inline]
    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// What it has dropped, by cause.
    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    /// Fails in a forked child, where nothing of the parent's engine may be touched.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        ensure!(!self.platform.is_inherited(), EBADF, "this object belongs to the parent process");
        Ok(())
    }

    /// Opens a device.
    pub fn open(self: &Arc<Self>, device: &Arc<Device>) -> Result<Arc<Context<P>>> {
        self.check_process()?;
        ensure!(!device.is_removed(), ENODEV, "the interface of {} is gone", device.name());
        let context = Arc::new(Context::new(self, device)?);
        let mut contexts = lock(&self.contexts);
        contexts.retain(|context| context.strong_count() > 0);
        contexts.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// Handles the end of one or more local peers, whose links are now dead.
    pub fn handle_peer_death(self: &Arc<Self>) {
        let blocks = self.blocks.take_dead();
        if !blocks.is_empty() {
            self.all_queue_pairs().iter().for_each(|qp| qp.check_link());
        }
        self.cm.handle_peer_death(self, &blocks);
    }

    /// Lets a queue pair go on that found its link full.
    pub fn resume(&self, qp_number: u32) {
        if let Some(qp) = self.queue_pair(qp_number) {
            qp.resume();
        }
    }

    /// Handles a local peer's report that nothing answers this queue pair.
    pub fn handle_bounce(&self, qp_number: u32) {
        if let Some(qp) = self.queue_pair(qp_number) {
            qp.handle_bounce();
        }
    }

    /// Gives `use_it` the link of a queue pair, if that is connected to the queue pair `peer`.
    pub fn with_link(&self, qp_number: u32, peer: u32, use_it: impl FnOnce(&mut P::Link)) {
        if let Some(qp) = self.queue_pair(qp_number) {
            qp.with_link(peer, use_it);
        }
    }

    /// Says goodbye to peers, as Linux does for a process that ends.
    pub fn shutdown(self: &Arc<Self>) {
        self.finish_checks();
        self.hurry();
        self.all_queue_pairs().iter().for_each(|qp| qp.resume());
        self.cm.shutdown(self);
    }

    /// Sends a management datagram over `local`, or else over the wire to `addressee`.
    pub(crate) fn send_management(
        &self,
        flow: &Flow,
        mad: &[u8; 256],
        local: Option<&P::Link>,
        addressee: Addressee,
    ) -> Result<()> {
        let header = management_header();
        let parcel = Parcel { header: &header, flow, payload: mad, origin: Origin::Local };
        self.record(&parcel);
        match local {
            Some(link) => self.send_on(link, &parcel),
            None => self.send_mad_on_wire(&parcel, addressee)?,
        }
        Ok(())
    }

    /// Puts a MAD in the capture without sending it.
    pub(crate) fn record_management(&self, flow: &Flow, mad: &[u8; 256]) {
        let header = &management_header();
        self.record(&Parcel { header, flow, payload: mad, origin: Origin::Local });
    }

    /// Hands a packet on to the local process that it is for.
    pub fn relay(&self, link: &P::Link, parcel: &Parcel<'_>) {
        let origin = match parcel.origin {
            Origin::Local | Origin::RelayedLocal => Origin::RelayedLocal,
            Origin::Wire | Origin::RelayedWire => Origin::RelayedWire,
        };
        self.send_on(link, &Parcel { origin, ..*parcel });
    }

    pub(crate) fn send_on(&self, link: &P::Link, parcel: &Parcel<'_>) {
        if self.allows_faults() && parcel.origin == Origin::Local {
            self.send_with_faults(link, parcel);
        } else if !link.send_packet(parcel) {
            self.drops.count(DropCause::LinkFull);
        }
    }

    pub(crate) fn queue_pair(&self, number: u32) -> Option<Arc<QueuePair<P>>> {
        read(&self.queue_pairs).get(&number).cloned()
    }

    pub(crate) fn all_queue_pairs(&self) -> Vec<Arc<QueuePair<P>>> {
        read(&self.queue_pairs).values().cloned().collect()
    }

    /// A number that no other object of this engine has.
    pub(crate) fn new_handle(&self) -> u32 {
        self.next_handle.fetch_add(1, Ordering::Relaxed)
    }
}

fn management_header() -> Header {
    Header {
        service: Service::Ud,
        first: true,
        last: true,
        pkey: 0xffff,
        destination_qp: MANAGEMENT_QP,
        source_qp: MANAGEMENT_QP,
        qkey: MANAGEMENT_QKEY,
        ..Header::default()
    }
}
