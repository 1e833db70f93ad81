//! The rules, and what a finding says about each.

use std::fmt;

/// How bad a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// Harmless, or likely to be meant.
    Note,
    /// Something that the device did on purpose, and that may be why the program failed.
    Suspect,
    /// Legal, but it fails on some adapters or under load.
    Warning,
    /// A rule was broken.
    Error,
}

impl Level {
    /// All of them, worst first.
    pub const ALL: [Self; 4] = [Self::Error, Self::Warning, Self::Suspect, Self::Note];

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        ["note", "suspect", "warning", "error"][self as usize]
    }
}

/// When it is known that a finding holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// At once.
    Seen,
    /// At the end. A call was refused, which is no fault in a program that then asks for less.
    Refused,
    /// If the program fails.
    Failure,
}

macro_rules! rules {
    ($($rule:ident $name:literal $level:ident $proof:ident
        $statement:literal $effect:literal $mend:literal;)+) => {
        /// A rule of verbs, or a habit of adapters.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Rule {
            $(#[doc = $statement] $rule,)+
        }

        impl Rule {
            /// All of them, in the manual's order.
            pub const ALL: &[Self] = &[$(Self::$rule),+];

            /// Its name in reports and suppression files.
            pub fn name(self) -> &'static str {
                match self { $(Self::$rule => $name,)+ }
            }

            /// The level of its findings. A lesser case may have a lower one.
            pub fn level(self) -> Level {
                match self { $(Self::$rule => Level::$level,)+ }
            }

            /// When its findings are known to hold.
            pub fn proof(self) -> Proof {
                match self { $(Self::$rule => Proof::$proof,)+ }
            }

            /// The rule itself.
            pub fn statement(self) -> &'static str {
                match self { $(Self::$rule => $statement,)+ }
            }

            /// What an adapter does to a program that breaks it.
            pub fn effect(self) -> &'static str {
                match self { $(Self::$rule => $effect,)+ }
            }

            /// How to mend the program.
            pub fn mend(self) -> &'static str {
                match self { $(Self::$rule => $mend,)+ }
            }
        }
    };
}

rules! {
    BufferChanged "buffer-changed" Error Seen
        "A request's buffer is the device's until its completion has been polled."
        "It reads and writes the buffer later, by DMA, so old and new bytes mix."
        "Wait for the completion, use another buffer, or send inline.";
    ReceiveBufferChanged "receive-buffer-changed" Warning Seen
        "A receive's buffer is the device's from the moment that it is posted."
        "A message can land at any time, before or after the program's own stores."
        "Fill or clear the buffer before posting it.";
    EarlyRead "early-read" Suspect Failure
        "The result of a READ or an atomic is there only once its completion has been polled."
        "It takes as long as the network and the peer do. No sleep is long enough."
        "Signal the request, and poll for its completion before using the buffer.";
    BadBuffer "bad-buffer" Error Seen
        "Each scatter or gather entry lies in a region of the queue's domain, with the rights and the room that it needs."
        "It fails the request with a local protection or length error, and the queue pair with it."
        "Register the whole buffer, with IBV_ACCESS_LOCAL_WRITE if data lands in it, and use its lkey.";
    RemoteRefusal "remote-refusal" Error Seen
        "A request fits the peer's key, range and rights, or the peer's receive."
        "The peer's adapter refuses it, and both queue pairs fail."
        "Keep the peer's region registered while its key is in use, and compare lengths and access flags.";
    MissingFence "missing-fence" Error Seen
        "A request does not wait for an earlier READ or atomic unless it is fenced."
        "It sends what the buffer held before the result arrived."
        "Set IBV_SEND_FENCE on the later request, or wait for the completion. A fence holds within one queue pair.";
    ReadOvertaken "read-overtaken" Warning Seen
        "A WRITE may land before an earlier READ of the same memory has taken its data."
        "The READ returns the bytes of the later WRITE, or some of them."
        "Set IBV_SEND_FENCE on the WRITE.";
    OrderAcrossQps "order-across-qps" Suspect Failure
        "Nothing orders the requests of different queue pairs."
        "It serves each queue pair by itself, so an announcement can arrive before its data."
        "Announce on the queue pair that carries the data, or wait for the WRITE's completion first.";
    ByteOrder "byte-order" Suspect Failure
        "The bytes of one WRITE land in any order, unless ibv_query_qp_data_in_order says otherwise."
        "With relaxed ordering or adaptive routing, the last byte can land first."
        "Follow the data with a second WRITE for the flag, or use a WRITE with immediate.";
    StaleKey "stale-key" Error Seen
        "A key ends with its region."
        "It fails the request, or reaches the region that has the key by now."
        "Take the key from the present region, and drop cached keys when deregistering.";
    StaleRegistration "stale-registration" Error Seen
        "A region keeps the pages that it was registered with, whatever is at their address later."
        "It goes on using the old pages, with no error: wrong data is sent, and arrivals are lost."
        "Deregister before munmap or free. A registration cache must watch for both.";
    DestroyedInUse "destroyed-in-use" Error Seen
        "A region or an address handle outlives the requests that name it."
        "A request that it has not finished fails, and the queue pair with it."
        "Poll the completions first, or destroy the queue pair first.";
    UseAfterDestroy "use-after-destroy" Error Seen
        "A handle ends when its object is destroyed."
        "Its library has freed the handle, so the call crashes or corrupts the heap."
        "Clear the pointer when destroying, and stop the threads that use it first.";
    AbandonedWork "abandoned-work" Note Seen
        "A request that has not completed when its queue pair stops may never be sent."
        "It flushes the request. The peer gets it only if the adapter was quick enough."
        "Signal the last request, and poll for it before disconnecting.";
    DestroyOrder "destroy-order" Error Seen
        "An object is destroyed after all that use it."
        "The call fails with EBUSY, and the object stays until the process ends."
        "Destroy queue pairs, then queues and regions, then channels and domains. Look at the results.";
    Leak "leak" Error Seen
        "All that was made in a domain, on a device or on a channel is destroyed before it."
        "It keeps the object and its pinned memory, and runs out in a program that goes on."
        "Destroy the object on every path, those of errors too.";
    LeftAtExit "left-at-exit" Note Seen
        "Objects that are left at exit are freed by the kernel."
        "Nothing, unless their number grows while the program runs."
        "Destroy them, if the code may become part of a longer-lived program.";
    UnacknowledgedEvent "unacknowledged-event" Error Seen
        "Every event that was read is acknowledged before its object is destroyed."
        "The destroying call waits for ever."
        "Call ibv_ack_cq_events, ibv_ack_async_event or rdma_ack_cm_event first.";
    MissedWakeup "missed-wakeup" Error Seen
        "Arming asks for an event at the next completion, not for those that are already there."
        "A completion that comes between the last poll and the arming may wake nobody."
        "Poll once more after ibv_req_notify_cq, and sleep only if that finds nothing.";
    PollOnce "poll-once" Suspect Failure
        "A completion comes some time after its request was posted."
        "It needs microseconds at least, so the first poll finds nothing."
        "Poll in a loop, or wait for a completion event.";
    UndefinedField "undefined-field" Suspect Failure
        "A failed completion has only wr_id, status, qp_num and vendor_err."
        "It leaves opcode, byte_len and the rest as they were, or fills them with anything."
        "Look at status first, and tell requests apart by wr_id.";
    NoReceive "no-receive" Error Seen
        "A receive is posted before the peer can send to it."
        "It drops a datagram, and fails a connection once rnr_retry is spent."
        "Post receives before accepting or connecting, and before the request that draws the answer.";
    OverCapacity "over-capacity" Error Refused
        "A queue takes the requests, entries and inline bytes that were granted. A slot is free once a completion at or after it has been polled."
        "It refuses the request, unless it happened to round the queue up."
        "Ask for what is used, count outstanding requests, and signal one before the queue is full.";
    CqOverrun "cq-overrun" Error Seen
        "A completion queue has room for every completion that waits in it."
        "It raises IBV_EVENT_CQ_ERR, and fails the queue and its queue pairs."
        "Make the queue as large as the work queues that use it together, or poll sooner.";
    CqTooSmall "cq-too-small" Warning Seen
        "A completion queue has room for all that its work queues can complete."
        "A burst, or the flush after an error, overruns the queue."
        "Make the queue as large as the work queues that use it together, or count what is outstanding.";
    AdapterLimit "adapter-limit" Error Refused
        "Sizes and depths stay within the adapter's limits."
        "It refuses the call with EINVAL."
        "Take the limits from ibv_query_device. For inline data, which has no query, try again with less.";
    LockedMemory "locked-memory" Error Refused
        "Registered memory is pinned, and counts against ulimit -l."
        "It refuses the registration with ENOMEM."
        "Register less or on demand, or raise the limit where the program will run.";
    Loopback "loopback" Error Refused
        "No RoCE adapter has a loopback address."
        "It finds no route to the address, and fails with ENODEV."
        "Use the address of the adapter's interface, even within one host.";
    MissingGid "missing-gid" Error Refused
        "An address on RoCE has a GID."
        "It refuses a bare LID with EINVAL."
        "Set is_global, grh.dgid and grh.sgid_index when the link layer is Ethernet.";
    GidIndex "gid-index" Warning Seen
        "The first GIDs of a RoCE port are link-local or RoCE v1, and neither crosses a router."
        "It connects, and then every request times out once the hosts are on different subnets."
        "Search the table with ibv_query_gid_ex for the RoCE v2 entry of the interface's address.";
    PathMtu "path-mtu" Error Seen
        "A path's MTU is at most the port's active MTU."
        "Small messages pass, and those that fill a packet are lost."
        "Use the lesser active_mtu of the two ports.";
    ErrorPathCrash "error-path-crash" Error Seen
        "Any call can fail."
        "It runs out of queue pairs, keys or pinned memory, or is reset."
        "Look at the call's result before using it.";
    ErrorPathHang "error-path-hang" Error Seen
        "Nothing waits for the outcome of a call that failed."
        "It gives no completion and no event for it."
        "Look at the call's result, and wake the threads that wait for it.";
    ErrorPathLeak "error-path-leak" Error Seen
        "A program that goes on or tidies up after a failure destroys what it had made."
        "It keeps the objects, so each failure makes the next more likely."
        "Undo the earlier steps on this path too.";
}

impl Rule {
    /// The rule with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|rule| rule.name() == name)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
