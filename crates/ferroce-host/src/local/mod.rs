//! The system calls under the link between two processes of one host: shared memory, and a Unix
//! socket that passes it, wakes a sleeper, and reports the peer's death.

mod connection;
mod handshake;
mod pull;
mod segment;
mod switchboard;
mod system_v;

pub use self::connection::{Bell, Connection, Credentials, News};
pub use self::segment::Shared;
pub use self::switchboard::{Listener, Switchboard};
