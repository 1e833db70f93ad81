//! Many connections, at once and one after another.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ferroce_types::cm::EventKind::Disconnected;
use ferroce_types::cm::PortSpace::Tcp;

use crate::call;
use crate::world::{SERVER, World};

const CONNECTIONS: isize = 100_000;

thread_local! {
    static ALLOCATED: Cell<isize> = const { Cell::new(0) };
}

/// Counts the bytes that each thread holds.
struct Counting;

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size() as isize);
        // SAFETY: the caller keeps `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED.set(ALLOCATED.get() - layout.size() as isize);
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn each_of_many_established_connections_is_small() {
    let mut world = World::on_one_host();
    // One destination has room for only as many connections as there are ephemeral ports.
    let destinations = [7000, 7001, 7002, 7003].map(|port| format!("198.18.0.2:{port}"));
    for at in &destinations {
        world.server.listen(Tcp, at, 0);
    }
    for to in destinations.iter().cycle().take(CONNECTIONS as usize) {
        world.establish(to);
        world.log.clear();
    }
    assert_eq!(world.deadline(), None);
    for side in [world.client, world.server] {
        let before = ALLOCATED.get();
        drop(side);
        let each = (before - ALLOCATED.get()) / CONNECTIONS;
        println!("{each} bytes for each connection");
        assert!((1..1536).contains(&each));
    }
}

#[test]
fn many_cycles_leave_memory_and_ports_as_they_were() {
    let mut world = World::new().listening();
    let mut warm = 0;
    for cycle in 0..CONNECTIONS {
        let (client, server) = world.establish(SERVER);
        call!(world.client, disconnect(client)).unwrap();
        world.deliver();
        world.server.expect(Disconnected, 0);
        call!(world.server, destroy_id(server)).unwrap();
        world.deliver();
        world.client.expect(Disconnected, 0);
        call!(world.client, destroy_id(client)).unwrap();
        world.log.clear();
        if cycle == 1000 {
            warm = ALLOCATED.get();
        }
    }
    assert_eq!(ALLOCATED.get(), warm);
    assert_eq!((world.deadline(), world.client.host.port_blocks.len()), (None, 1));
}
