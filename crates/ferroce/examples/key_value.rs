//! A key-value store whose lookups never involve the server's program: clients READ its table.
//! Only a `put` is a message.
//!
//! ```text
//! key_value serve 0.0.0.0:7471
//! key_value put server:7471 colour green
//! key_value get server:7471 colour
//! ```

use std::sync::Mutex;

use ferroce::{Access, Connection, Listener, RemoteMemory, Request, SharedMemory};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A slot is a checksum and then `key=value`, padded with zeros. An empty one is all zeros.
const SLOT: usize = 128;
const SLOTS: usize = 1024;
const CHECKSUM: usize = 8;

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(address),
        ["put", address, key, value] if !key.contains('=') => put(address, key, value),
        ["get", address, key] => get(address, key),
        _ => Err("usage: key_value serve ADDRESS | put ADDRESS KEY VALUE | get ADDRESS KEY".into()),
    }
}

fn serve(address: &str) -> Result {
    let (listener, table) = (Listener::bind(address)?, SharedMemory::new(SLOTS * SLOT)?);
    println!("listening at {}", listener.local_address());
    let (table, writer) = (&table, &Mutex::new(()));
    std::thread::scope(|scope| {
        loop {
            let request = listener.next_request()?;
            scope
                .spawn(|| attend(request, table, writer).inspect_err(|error| eprintln!("{error}")));
        }
    })
}

fn attend(request: Request, table: &SharedMemory, writer: &Mutex<()>) -> Result {
    let region = request.domain().register(table, Access::REMOTE_READ)?;
    let connection = request.accept(&region.remote().to_bytes())?;
    while let Some(entry) = connection.receive()? {
        let turn = writer.lock();
        let answer =
            store(table, &entry).map_or_else(|error| error.to_string(), |()| String::new());
        drop(turn);
        connection.send(answer.as_bytes())?;
    }
    Ok(())
}

fn store(table: &SharedMemory, entry: &[u8]) -> Result {
    let mut new = [0; SLOT];
    let room = new[CHECKSUM..].get_mut(..entry.len()).ok_or("the entry is too long")?;
    room.copy_from_slice(entry);
    let checksum = hash(&new[CHECKSUM..]);
    new[..CHECKSUM].copy_from_slice(&checksum.to_be_bytes());

    let (key, mut old) = (split(&new).ok_or("the entry has no key")?.0, [0; SLOT]);
    for offset in offsets(key) {
        table.read(offset, &mut old)?;
        if split(&old).is_none_or(|(occupant, _)| occupant == key) {
            return Ok(table.write(offset, &new)?);
        }
    }
    Err("the table is full".into())
}

fn put(address: &str, key: &str, value: &str) -> Result {
    let connection = Connection::connect(address)?;
    connection.send(format!("{key}={value}").as_bytes())?;
    match &connection.receive()?.ok_or("the server hung up")?[..] {
        b"" => Ok(()),
        complaint => Err(String::from_utf8_lossy(complaint).into()),
    }
}

fn get(address: &str, key: &str) -> Result {
    let connection = Connection::connect(address)?;
    let table = RemoteMemory::from_bytes(connection.private_data())?;
    let mut slot = connection.create_buffer(SLOT)?;
    for offset in offsets(key.as_bytes()) {
        // A READ that crosses a `put` may see half of it. The checksum tells.
        loop {
            slot = connection.read(table.slice(offset as u64..)?, slot)?;
            let (checksum, entry) = slot.split_at(CHECKSUM);
            if checksum == hash(entry).to_be_bytes() || slot[..] == [0; SLOT] {
                break;
            }
        }
        let Some((occupant, value)) = split(&slot) else { break };
        if occupant == key.as_bytes() {
            println!("{}", String::from_utf8_lossy(value).trim_end_matches('\0'));
            return Ok(());
        }
    }
    Err("no such key".into())
}

/// The key and the value in a slot that is not empty.
fn split(slot: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut parts = slot[CHECKSUM..].splitn(2, |&byte| byte == b'=');
    parts.next().zip(parts.next())
}

/// The slots where a key may be, in order.
fn offsets(key: &[u8]) -> impl Iterator<Item = usize> + use<> {
    let home = (hash(key) % SLOTS as u64) as usize;
    (0..SLOTS).map(move |step| (home + step) % SLOTS * SLOT)
}

/// FNV-1a.
fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}
