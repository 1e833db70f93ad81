//! What the connection manager's messages say of one connection or lookup.

use std::time::Duration;

use ferroce_types::Mtu;
use ferroce_wire::mad::{Message, RejectReason, SidrStatus};
use ferroce_wire::private_data::{Endpoints, service_port};

use crate::conversation::{End, Side};
use crate::words::{self, count, private, span};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Unseen,
    Requested,
    Accepted,
    Established,
    Disconnecting,
    Closed,
}

#[derive(Default)]
pub struct Handshake {
    pub stage: Stage,
    pub closed_by: Option<Side>,
    service: Option<u64>,
    requests: u64,
    first_request: Duration,
    /// From the first request to the answer, or else to the latest message about it.
    wait: Duration,
    asked_for_time: bool,
    /// A refusal, or the answer to a lookup.
    conclusion: Option<String>,
}

impl Handshake {
    /// Takes a message, notes what it tells of the `ends`, and returns its details.
    pub fn add(
        &mut self,
        time: Duration,
        from: Side,
        message: &Message,
        ends: &mut [End; 2],
    ) -> String {
        if self.stage == Stage::Requested {
            self.wait = time.saturating_sub(self.first_request);
        }
        let (stage, details) = match message {
            Message::Request(request) => {
                ends[from as usize].qp = Some(request.qp_number);
                let (service, data) =
                    self.add_request(time, request.service_id, &request.private_data, ends);
                let mtu = Mtu::from_raw(request.mtu).map_or(0, Mtu::bytes);
                (Stage::Requested, format!("{service}, MTU {mtu}{data}"))
            }
            Message::SidrRequest(request) => {
                let (service, data) =
                    self.add_request(time, request.service_id, &request.private_data, ends);
                (Stage::Requested, service + &data)
            }
            Message::Receipt(_) => {
                self.asked_for_time = true;
                (self.stage, "asks for more time".to_owned())
            }
            Message::Reply(reply) => {
                // An XRC target has its number in the other field.
                let qp = if reply.qp_number == 0 { reply.local_context } else { reply.qp_number };
                ends[from as usize].qp = Some(qp);
                (Stage::Accepted, format!("accepts{}", private(&reply.private_data)))
            }
            Message::ReadyToUse(_) => (Stage::Established, String::new()),
            Message::Reject(reject) => {
                let data = private(&reject.private_data);
                let cause = match (reject.reason, from) {
                    (RejectReason::INVALID_SERVICE_ID, _) => self.nobody_listens(),
                    (RejectReason::CONSUMER, Side::Right) => "the server refused".to_owned(),
                    (RejectReason::CONSUMER, Side::Left) => "the client withdrew".to_owned(),
                    (reason, _) => reason.to_string(),
                };
                self.conclusion.get_or_insert(format!("rejected: {cause}{data}"));
                (Stage::Closed, format!("reason {}{data}", reject.reason.0))
            }
            Message::DisconnectRequest(_) => {
                self.closed_by.get_or_insert(from);
                (Stage::Disconnecting, String::new())
            }
            Message::DisconnectReply(_) => (Stage::Closed, String::new()),
            Message::SidrReply(reply) => {
                self.service = self.service.or(Some(reply.service_id));
                let (qp, qkey, data) = (reply.qp_number, reply.qkey, private(&reply.private_data));
                self.conclusion = Some(match reply.status {
                    SidrStatus::SUCCESS => {
                        format!("found: {} is QP {qp:#x}, Q_Key {qkey:#x}", self.service())
                    }
                    SidrStatus::UNSUPPORTED => format!("rejected: {}", self.nobody_listens()),
                    status => format!("rejected: {status}{data}"),
                });
                (Stage::Closed, format!("status {}{data}", reply.status.0))
            }
        };
        self.stage = self.stage.max(stage);
        details
    }

    /// Returns the service and the program's private data, in words.
    fn add_request(
        &mut self,
        time: Duration,
        service: u64,
        mut data: &[u8],
        ends: &mut [End; 2],
    ) -> (String, String) {
        if self.requests == 0 {
            (self.first_request, self.service) = (time, Some(service));
        }
        self.requests += 1;
        if let Some((space, port)) = service_port(service) {
            ends[Side::Right as usize].port = Some(port);
            if let Ok((endpoints, rest)) = Endpoints::parse(space, data) {
                (ends[Side::Left as usize].port, data) = (Some(endpoints.source_port), rest);
            }
        }
        (self.service(), if self.requests > 1 { ", again".to_owned() } else { private(data) })
    }

    /// The whole verdict, unless a connection was made. Data shows that as well as an RTU does.
    pub fn verdict(&self, carried_data: bool) -> Option<String> {
        let (service, wait) = (self.service(), span(self.wait));
        self.conclusion.clone().or_else(|| match self.stage {
            _ if carried_data => None,
            Stage::Requested if self.asked_for_time => Some(format!(
                "not accepted: the request for {service} arrived, and the server had not answered \
                 after {wait}"
            )),
            Stage::Requested if self.requests == 1 => {
                Some(format!("no answer: the capture has only one request for {service}"))
            }
            Stage::Requested => Some(format!(
                "no answer: {} for {service} in {wait}; the host is down, has no RoCE, or drops \
                 UDP port 4791",
                count(self.requests, "request")
            )),
            Stage::Accepted => {
                Some("half open: the server accepted, and the client never confirmed".to_owned())
            }
            _ => None,
        })
    }

    /// Whether the capture has its request, which tells the client from the server.
    pub fn is_whole(&self) -> bool {
        self.requests > 0
    }

    /// What slowed the handshake.
    pub fn remark(&self) -> Option<String> {
        let wait = span(self.wait);
        if self.requests > 1 && !self.asked_for_time {
            return Some(format!("it took {} in {wait}", count(self.requests, "request")));
        }
        (self.wait >= Duration::from_secs(1)).then(|| format!("the server took {wait} to accept"))
    }

    fn service(&self) -> String {
        self.service.map_or("that port".to_owned(), words::service)
    }

    fn nobody_listens(&self) -> String {
        format!("nobody listens on {}", self.service())
    }
}
