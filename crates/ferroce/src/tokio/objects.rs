//! The object level's four sources of events.

use super::driver::Watched;
use crate::Result;
use crate::cm::{self, Event};
use crate::macros::debug_by;
use crate::verbs::{self, AsyncEvent, Completion, Context};

macro_rules! watched {
    ($(#[$doc:meta])* $name:ident($object:ty), $poll:ident -> $item:ty) => {
        $(#[$doc])*
        pub struct $name(Watched<$object>);

        impl $name {
            /// Has the current runtime watch it, which it can do once.
            pub fn new(object: $object) -> Result<Self> {
                Watched::new(object).map(Self)
            }

            /// What it was made from.
            pub fn get_ref(&self) -> &$object {
                self.0.get()
            }

            #[doc = concat!("Waits until [`", stringify!($object), "::", stringify!($poll), "`] gives something.")]
            pub async fn wait(&self) -> Result<$item> {
                self.0.wait(|| self.get_ref().$poll()).await
            }
        }

        debug_by!($name: get_ref);
    };
}

watched! {
    /// The connection manager's events, awaited.
    EventChannel(cm::EventChannel), poll -> Event
}

watched! {
    /// The tokens of the completion queues that fire on a channel, awaited.
    CompletionChannel(verbs::CompletionChannel), poll -> usize
}

watched! {
    /// A device's asynchronous events, awaited.
    AsyncEvents(Context), poll_event -> AsyncEvent
}

/// The completions of a queue that has a channel of its own, awaited.
pub struct CompletionQueue {
    channel: Watched<verbs::CompletionChannel>,
    queue: verbs::CompletionQueue,
}

impl CompletionQueue {
    /// Has the current runtime watch a queue from [`Context::create_completion_queue`].
    pub fn new(queue: verbs::CompletionQueue) -> Result<Self> {
        Ok(Self { channel: Watched::new(queue.own_channel()?.clone())?, queue })
    }

    /// What it was made from.
    pub fn get_ref(&self) -> &verbs::CompletionQueue {
        &self.queue
    }

    /// Waits for the next completion.
    pub async fn wait(&mut self) -> Result<Completion> {
        self.channel.wait(|| self.queue.poll_or_arm()).await
    }
}

debug_by!(CompletionQueue: get_ref);
