//! Copies a file by RDMA READ. Once the server has accepted, it makes no call until the end.
//!
//! ```text
//! copy serve 0.0.0.0:7471 FILE
//! copy fetch server:7471 FILE
//! ```

use std::fs::File;
use std::io::{Read, Write};

use ferroce::{Access, Connection, Listener, RemoteMemory, SharedMemory};
use indicatif::{ProgressBar, ProgressStyle};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const CHUNK: usize = 1 << 20;

fn main() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb, address, path] if verb == "serve" => serve(address, path),
        [verb, address, path] if verb == "fetch" => fetch(address, path),
        _ => Err("usage: copy serve|fetch ADDRESS FILE".into()),
    }
}

fn serve(address: &str, path: &str) -> Result {
    let mut file = File::open(path)?;
    let size = usize::try_from(file.metadata()?.len())?;
    let (memory, mut chunk) = (SharedMemory::new(size.max(1))?, vec![0; CHUNK]);
    for offset in (0..size).step_by(CHUNK) {
        let chunk = &mut chunk[..CHUNK.min(size - offset)];
        file.read_exact(chunk)?;
        memory.write(offset, chunk)?;
    }

    let listener = Listener::bind(address)?;
    println!("listening at {}", listener.local_address());
    let request = listener.next_request()?;
    let region = request.domain().register(&memory, Access::REMOTE_READ)?;
    let connection = request.accept(&region.remote().slice(..size as u64)?.to_bytes())?;
    while connection.receive()?.is_some() {}
    Ok(())
}

fn fetch(address: &str, path: &str) -> Result {
    let connection = Connection::connect(address)?;
    let source = RemoteMemory::from_bytes(connection.private_data())?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let progress = ProgressBar::new(source.len()).with_style(style);

    let (mut file, mut buffer) = (File::create(path)?, connection.create_buffer(CHUNK)?);
    for offset in (0..source.len()).step_by(CHUNK) {
        let rest = source.slice(offset..)?;
        buffer.resize(rest.len().min(CHUNK as u64) as usize)?;
        buffer = connection.read(rest, buffer)?;
        file.write_all(&buffer)?;
        progress.inc(buffer.len() as u64);
    }
    progress.finish();
    println!("copied {} bytes", source.len());
    Ok(connection.close()?)
}
