//! Sends to a group, or prints what is sent to it until `bye`. The first address is this host's.
//!
//! ```text
//! multicast 192.0.2.1 239.1.1.1
//! multicast 192.0.2.2 239.1.1.1 hello bye
//! ```

use std::net::IpAddr;

use ferroce::DatagramEndpoint;
use ferroce::cm::Membership;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [local, group, words @ ..] = &arguments[..] else {
        return Err("usage: multicast LOCAL GROUP [WORD...]".into());
    };
    let (endpoint, group) = (DatagramEndpoint::bind((&local[..], 0))?, group.parse::<IpAddr>()?);

    if !words.is_empty() {
        let everyone = endpoint.join(group, Membership::SendOnly)?;
        for word in words {
            endpoint.send_to(word.as_bytes(), &everyone)?;
        }
        return Ok(());
    }

    endpoint.join(group, Membership::Full)?;
    println!("joined {group}");
    loop {
        let datagram = endpoint.receive()?;
        let sender = datagram.sender()?.gid().unwrap_or_default().to_ip();
        println!("{sender}: {}", String::from_utf8_lossy(&datagram));
        if &datagram[..] == b"bye" {
            return Ok(());
        }
    }
}
