//! What the connection manager's messages say of one connection or lookup.

use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use ferroce_types::Mtu;
use ferroce_wire::mad::{Message, RejectReason, SidrStatus};
use ferroce_wire::private_data::{Endpoints, service_port};

use crate::conversation::{End, Side};
use crate::packet::{Management, Moment};
use crate::words::{self, count, span};

/// How much of a REQ holds its queue pair, and of a SIDR_REP its Q_Key.
const UP_TO_QP: usize = 35;
const UP_TO_QKEY: usize = 24;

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
    /// Who sent the first DREQ, and when.
    pub closed_by: Option<(Side, Moment)>,
    /// The digest of the request.
    request: Option<u64>,
    /// Whether the request was refused at first.
    was_early: bool,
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
        at: Moment,
        from: Side,
        management: &Management,
        ends: &mut [End; 2],
    ) -> String {
        let (time, is_whole) = (at.time, management.is_whole());
        let private = |data| if is_whole { words::private(data) } else { String::new() };
        let message = &management.mad.message;
        // A client may ask again after a refusal, and find a listener by then.
        if matches!(message, Message::Reply(_) | Message::MessageReceipt(_))
            && self.conclusion == Some(format!("rejected: {}", self.nobody_listens()))
        {
            (self.stage, self.conclusion, self.was_early) = (Stage::Requested, None, true);
        }
        if self.stage == Stage::Requested {
            self.wait = time.saturating_sub(self.first_request);
        }
        let (stage, details) = match message {
            Message::Request(request) => {
                if management.seen >= UP_TO_QP {
                    ends[from as usize].qp = Some(request.qp_number);
                }
                let (service, data) = self.add_request(
                    time,
                    management,
                    request.service_id,
                    &request.private_data,
                    ends,
                );
                let mtu = Mtu::from_raw(request.mtu).map(|mtu| format!(", MTU {}", mtu.bytes()));
                (Stage::Requested, service + &mtu.unwrap_or_default() + &data)
            }
            Message::SidrRequest(request) => {
                let (service, data) = self.add_request(
                    time,
                    management,
                    request.service_id,
                    &request.private_data,
                    ends,
                );
                (Stage::Requested, service + &data)
            }
            Message::MessageReceipt(_) => {
                self.asked_for_time = true;
                (self.stage, "asks for more time".to_owned())
            }
            Message::Reply(reply) => {
                // An XRC target has its number in the other field.
                let qp = if reply.qp_number == 0 { reply.local_eecn } else { reply.qp_number };
                ends[from as usize].qp = Some(qp).filter(|qp| *qp != 0);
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
                self.closed_by.get_or_insert((from, at));
                (Stage::Disconnecting, String::new())
            }
            Message::DisconnectReply(_) => (Stage::Closed, String::new()),
            Message::SidrReply(reply) => {
                self.service =
                    self.service.or((management.seen >= UP_TO_QKEY).then_some(reply.service_id));
                let (qp, qkey, data) = (reply.qp_number, reply.qkey, private(&reply.private_data));
                self.conclusion = Some(match reply.status {
                    SidrStatus::SUCCESS if management.seen < UP_TO_QKEY => {
                        format!("found: {} is QP {qp:#x}", self.service())
                    }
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
        management: &Management,
        service: u64,
        mut data: &[u8],
        ends: &mut [End; 2],
    ) -> (String, String) {
        if self.requests == 0 {
            (self.first_request, self.service) = (time, Some(service));
            self.request = Some(digest(management));
        }
        self.requests += 1;
        if let Some((space, port)) = service_port(service) {
            ends[Side::Right as usize].port = Some(port);
            if let Ok((endpoints, rest)) = Endpoints::parse(space, data) {
                (ends[Side::Left as usize].port, data) = (Some(endpoints.source_port), rest);
            }
        }
        let details = match self.requests {
            1 if management.is_whole() => words::private(data),
            1 => String::new(),
            _ => ", again".to_owned(),
        };
        (self.service(), details)
    }

    /// Whether `request` repeats this one's.
    pub fn began_with(&self, request: &Management) -> bool {
        self.request == Some(digest(request)) && self.closed_by.is_none()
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
        if self.was_early {
            return Some(format!("nobody listened for the first {wait}"));
        }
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

fn digest(request: &Management) -> u64 {
    let mut digest = DefaultHasher::new();
    digest.write(&request.mad.emit());
    digest.finish()
}
