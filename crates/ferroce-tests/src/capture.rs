//! Packet captures, read by tshark.

use std::fs;
use std::net::UdpSocket;

use crate::{Host, Process, Signal, stage};

/// The discard port, which takes the datagrams that mark a capture's start and end.
const MARKER_PORT: u16 = 9;

/// A running capture of the RoCEv2 packets on a host's interface.
#[derive(Debug)]
pub struct Capture<'a> {
    host: &'a Host,
    dumpcap: Process,
}

impl<'a> Capture<'a> {
    /// Returns once packets are being recorded. The link needs a host at its other end, and
    /// [`Host::disable_offloads`] on each end that runs ferroce.
    pub fn start(host: &'a Host) -> Self {
        let dumpcap = host.root(format!("dumpcap -q -B 64 -i {} -w - -f", host.interface()));
        let dumpcap = dumpcap.arg(format!("udp port 4791 or udp port {MARKER_PORT}"));
        let mut capture = Self { host, dumpcap: dumpcap.limit_seconds(600).spawn() };
        capture.mark("the capture starts");
        capture
    }

    /// Stops once everything sent so far has been recorded.
    pub fn finish(mut self) -> Packets<'a> {
        self.mark("the capture ends");
        let file = self.dumpcap.stdout_path();
        self.dumpcap.signal(Signal::TERM);
        self.dumpcap.succeeds();
        Packets { host: self.host, file: stage(file), passes: "" }
    }

    fn mark(&mut self, text: &str) {
        let socket = self.host.enter(|| UdpSocket::bind((self.host.ipv4(), 0))).unwrap();
        let marker = text.as_bytes();
        self.dumpcap.wait_until(text, |dumpcap| {
            socket.send_to(marker, (self.host.neighbour(), MARKER_PORT)).unwrap();
            let recorded = fs::read(dumpcap.stdout_path()).unwrap();
            recorded.windows(marker.len()).rev().any(|window| window == marker)
        });
    }
}

/// A capture file.
#[derive(Debug)]
pub struct Packets<'a> {
    host: &'a Host,
    file: String,
    passes: &'static str,
}

impl<'a> Packets<'a> {
    /// A capture that something else wrote, to be read by a tshark on `host`.
    pub fn open(host: &'a Host, file: &str) -> Self {
        Self { host, file: stage(file), passes: "" }
    }

    /// Has tshark read the file twice, which it needs to dissect a request's private data.
    pub fn in_two_passes(self) -> Self {
        Self { passes: "-2", ..self }
    }

    /// The values of tshark's `fields`, for each RoCEv2 packet that passes the display `filter`.
    pub fn fields(&self, filter: &str, fields: &[&str]) -> Vec<Vec<String>> {
        let options = fields.iter().map(|field| format!(" -e {field}")).collect::<String>();
        let rows = self.tshark(&format!("-T fields{options}"), filter);
        rows.lines().map(|row| row.split('\t').map(String::from).collect()).collect()
    }

    /// How many RoCEv2 packets pass the display `filter`.
    pub fn count(&self, filter: &str) -> usize {
        self.fields(filter, &["frame.number"]).len()
    }

    /// Requires some RoCEv2 packets, and that tshark decodes them all with no complaint.
    #[track_caller]
    pub fn assert_well_formed(&self) {
        assert!(self.count("infiniband") > 0, "no RoCEv2 packet was captured");
        let bad = self.tshark("", "!infiniband || _ws.malformed || _ws.expert.severity >= warning");
        assert!(bad.is_empty(), "tshark objects to:\n{bad}");
    }

    fn tshark(&self, options: &str, filter: &str) -> String {
        // The RPC-over-RDMA dissector tries every SEND, and calls any short payload malformed.
        let options = format!("-n --disable-protocol rpcordma {} {options}", self.passes);
        let tshark = self.host.user(format!("tshark {options} -r {} -Y", self.file));
        tshark.arg(format!("udp.dstport == 4791 && ({filter})")).succeeds().stdout
    }
}
