//! XRC domains, within one process.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, RwLock, Weak};

use ferroce_types::{Result, bail, ensure};
use rustc_hash::FxHashMap;

use crate::lifetime::{Lifetime, Retained};
use crate::{Context, Platform, QueuePair, SharedQueue, lock, read, write};

const WHAT: &str = "XRC domain";

/// A file's device and inode numbers.
type FileIdentity = (u64, u64);

/// The domains that were opened through a file.
pub(crate) struct XrcDomains<P: Platform>(Mutex<FxHashMap<FileIdentity, Weak<XrcDomain<P>>>>);

impl<P: Platform> Default for XrcDomains<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// A set of XRC targets and the shared receive queues that they deliver to.
pub struct XrcDomain<P: Platform> {
    context: Arc<Context<P>>,
    file: Option<FileIdentity>,
    opens: AtomicU32,
    queues: RwLock<FxHashMap<u32, Arc<SharedQueue<P>>>>,
    pub(crate) lifetime: Lifetime,
}

impl<P: Platform> Context<P> {
    /// Opens the domain of a file (its device and inode), or with no file makes a new one.
    pub fn open_xrc_domain(
        self: &Arc<Self>,
        file: Option<FileIdentity>,
        create: bool,
        exclusive: bool,
    ) -> Result<Arc<XrcDomain<P>>> {
        self.check_usable()?;
        let mut domains = lock(&self.engine().xrc_domains.0);
        if let Some(domain) = file.and_then(|file| domains.get(&file)?.upgrade()) {
            ensure!(!exclusive, EINVAL, "the file has an XRC domain, and O_EXCL was given");
            domain.opens.fetch_add(1, Ordering::Relaxed);
            return Ok(domain);
        }
        ensure!(create || file.is_none(), EAGAIN, "the file has no XRC domain in this process");
        let domain = Arc::new(XrcDomain {
            context: Arc::clone(self),
            file,
            opens: 1.into(),
            queues: RwLock::default(),
            lifetime: Lifetime::default(),
        });
        domains.extend(file.map(|file| (file, Arc::downgrade(&domain))));
        Ok(domain)
    }
}

impl<P: Platform> XrcDomain<P> {
    /// Opens one of its targets again. Each opening needs its own `destroy`.
    pub fn open_queue_pair(self: &Arc<Self>, number: u32) -> Result<Arc<QueuePair<P>>> {
        self.context.check_usable()?;
        match self.context.engine().queue_pair(number) {
            Some(qp) if qp.reopen(self) => Ok(qp),
            _ => bail!(EINVAL, "the XRC domain has no target {number:#x} in this process"),
        }
    }

    /// Undoes one opening. The last fails while something is still in the domain.
    pub fn destroy(&self) -> Result<()> {
        if self.context.engine().platform().is_inherited() {
            return Ok(());
        }
        let mut domains = lock(&self.context.engine().xrc_domains.0);
        if self.opens.load(Ordering::Relaxed) > 1 {
            self.opens.fetch_sub(1, Ordering::Relaxed);
        } else if let (true, Some(file)) = (self.lifetime.end(WHAT)?, &self.file) {
            domains.remove(file);
        }
        Ok(())
    }

    pub(crate) fn retain(&self) -> Result<Retained<'_>> {
        self.context.check_usable()?;
        self.lifetime.retain(WHAT)
    }

    pub(crate) fn queue(&self, number: u32) -> Option<Arc<SharedQueue<P>>> {
        read(&self.queues).get(&number).cloned()
    }

    pub(crate) fn insert_queue(&self, queue: &Arc<SharedQueue<P>>) {
        write(&self.queues).insert(queue.number(), Arc::clone(queue));
    }

    pub(crate) fn remove_queue(&self, number: u32) {
        write(&self.queues).remove(&number);
        self.lifetime.release();
    }
}
