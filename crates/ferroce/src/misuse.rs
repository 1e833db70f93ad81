//! Misuse that must not build. Only rustdoc's tests see this module.
//!
//! This one builds, so the rest do not fail for their frame:
//!
//! ```
//! use ferroce::{verbs::*, *};
//! fn case(mut buffer: Buffer, queue_pair: QueuePair) -> Result<()> {
//!     buffer[0] = 1;
//!     queue_pair.post_receive(0, buffer)?;
//!     Ok(())
//! }
//! ```
//!
//! A buffer cannot be touched while a request has it.
//!
//! ```compile_fail,E0382
//! use ferroce::{verbs::*, *};
//! fn case(mut buffer: Buffer, queue_pair: QueuePair) -> Result<()> {
//!     queue_pair.post_receive(0, buffer)?;
//!     buffer[0] = 1;
//!     Ok(())
//! }
//! ```
//!
//! Nor can it be posted twice.
//!
//! ```compile_fail,E0382
//! use ferroce::{verbs::*, *};
//! fn case(buffer: Buffer, queue_pair: QueuePair) -> Result<()> {
//!     queue_pair.post_send(SendRequest::send(buffer))?;
//!     queue_pair.post_receive(0, buffer)?;
//!     Ok(())
//! }
//! ```
//!
//! Nor can it be copied.
//!
//! ```compile_fail,E0277
//! use ferroce::{verbs::*, *};
//! fn case(buffer: Buffer) -> Result<()> {
//!     let copy = <Buffer as Clone>::clone(&buffer);
//!     Ok(())
//! }
//! ```
//!
//! A borrow of its bytes cannot outlast posting.
//!
//! ```compile_fail,E0505
//! use ferroce::{verbs::*, *};
//! fn case(buffer: Buffer, queue_pair: QueuePair) -> Result<()> {
//!     let bytes = &buffer[..];
//!     queue_pair.post_receive(0, buffer)?;
//!     assert!(bytes.is_empty());
//!     Ok(())
//! }
//! ```
//!
//! A receive cannot borrow a buffer.
//!
//! ```compile_fail,E0277
//! use ferroce::{verbs::*, *};
//! fn case(mut buffer: Buffer, queue_pair: QueuePair) -> Result<()> {
//!     queue_pair.post_receive(0, &mut buffer)?;
//!     Ok(())
//! }
//! ```
//!
//! A READ cannot land in a plain slice.
//!
//! ```compile_fail,E0277
//! use ferroce::{verbs::*, *};
//! fn case(remote: RemoteMemory) -> Result<()> {
//!     let request = SendRequest::read(&mut [0u8; 8][..], remote);
//!     Ok(())
//! }
//! ```
//!
//! Inline bytes must live until they are posted.
//!
//! ```compile_fail,E0597
//! use ferroce::{verbs::*, *};
//! fn case(queue_pair: QueuePair) -> Result<()> {
//!     let request = {
//!         let bytes = vec![0u8; 8];
//!         SendRequest::send(&bytes[..])
//!     };
//!     queue_pair.post_send(request)?;
//!     Ok(())
//! }
//! ```
//!
//! A connection's READ owns its buffer too.
//!
//! ```compile_fail,E0382
//! use ferroce::{verbs::*, *};
//! fn case(connection: Connection, remote: RemoteMemory, buffer: Buffer) -> Result<()> {
//!     connection.read(remote, buffer)?;
//!     assert!(buffer.is_empty());
//!     Ok(())
//! }
//! ```
//!
//! Memory that peers may write is no slice.
//!
//! ```compile_fail,E0608
//! use ferroce::{verbs::*, *};
//! fn case(memory: SharedMemory) -> Result<()> {
//!     let bytes = &memory[..];
//!     Ok(())
//! }
//! ```
//!
//! Nor is its region.
//!
//! ```compile_fail,E0608
//! use ferroce::{verbs::*, *};
//! fn case(region: MemoryRegion) -> Result<()> {
//!     let bytes = &region[..];
//!     Ok(())
//! }
//! ```
//!
//! A message's bytes end with the message.
//!
//! ```compile_fail,E0505
//! use ferroce::{verbs::*, *};
//! fn case(connection: Connection) -> Result<()> {
//!     let message = connection.receive()?.unwrap();
//!     let bytes = &message[..];
//!     drop(message);
//!     assert!(bytes.is_empty());
//!     Ok(())
//! }
//! ```
//!
//! A message ends before its connection.
//!
//! ```compile_fail,E0505
//! use ferroce::{verbs::*, *};
//! fn case(connection: Connection) -> Result<()> {
//!     let message = connection.receive()?;
//!     connection.close()?;
//!     drop(message);
//!     Ok(())
//! }
//! ```
//!
//! A datagram ends before its endpoint.
//!
//! ```compile_fail,E0505
//! use ferroce::{verbs::*, *};
//! fn case(endpoint: DatagramEndpoint) -> Result<()> {
//!     let datagram = endpoint.receive()?;
//!     drop(endpoint);
//!     drop(datagram);
//!     Ok(())
//! }
//! ```
//!
//! A request is answered once.
//!
//! ```compile_fail,E0382
//! use ferroce::{verbs::*, *};
//! fn case(request: Request) -> Result<()> {
//!     request.accept(&[])?;
//!     request.reject(&[])?;
//!     Ok(())
//! }
//! ```
//!
//! Raw lists need `unsafe`.
//!
//! ```compile_fail,E0133
//! use ferroce::{verbs::*, *};
//! fn case(queue_pair: QueuePair) -> Result<()> {
//!     queue_pair.post_receive(0, Sink::raw(&[]))?;
//!     Ok(())
//! }
//! ```
//!
//! Raw memory does too.
//!
//! ```compile_fail,E0133
//! use ferroce::{verbs::*, *};
//! fn case(domain: ProtectionDomain, start: *mut u8) -> Result<()> {
//!     let region = domain.register_raw(start, 1, Access::empty())?;
//!     Ok(())
//! }
//! ```
