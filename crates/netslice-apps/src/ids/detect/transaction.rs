//! Runs the rules on the buffers of a transaction, such as an HTTP request with its response, and logs it.

use super::compile::CompiledRule;
use super::evaluate::Evaluation;
use super::inspect::{Inspection, Scratch};
use super::prefilter::Haystack;
use crate::common::app_layer::{App, Fields, Found, InspectedBytes, Request, Role, dns, is_quic};
use crate::ids::Event;
use crate::ids::log::dns::{Question, write_event};
use crate::ids::log::summary::Summary;
use crate::ids::rules::transformed;

/// How many transactions of a flow are remembered, for requests that are pipelined.
const KEPT: u64 = 8;

/// A flow's latest transactions.
#[derive(Default)]
pub struct Transactions {
    /// Transaction *n* is at *n* modulo [`KEPT`].
    summaries: Vec<Summary>,
    count: u64,
    /// The first HTTP request that has no response yet.
    unanswered: u64,
    /// The transaction that each direction is in.
    current: [Option<u64>; 2],
    /// The bytes that they have taken from the memcap.
    pub charged: usize,
    has_server_hello: bool,
}

impl Transactions {
    fn index(&self, id: u64) -> Option<usize> {
        let index = (id % KEPT) as usize;
        self.summaries.get(index).is_some_and(|it| it.id == id && it.app.is_some()).then_some(index)
    }

    /// The transaction of a direction, or else that of the other.
    pub fn current(&self, to_client: bool) -> Option<&Summary> {
        let id = self.current[usize::from(to_client)].or(self.current[usize::from(!to_client)])?;
        self.summaries.get(self.index(id)?)
    }
}

/// How far the rules have got with one direction of a transaction.
#[derive(Default)]
pub struct Progress {
    /// The indices of the candidates that wait for a body or a certificate.
    waiting: Vec<u32>,
    /// The IDs of the rules whose buffers have matched.
    matched: Vec<u64>,
}

impl Progress {
    pub fn memory(&self) -> usize {
        size_of_val(&self.waiting[..]) + size_of_val(&self.matched[..])
    }

    /// Starts again with the indices of new rules.
    pub fn renumber(&mut self, fields: &mut Fields) {
        self.waiting.clear();
        fields.scanned = 0;
    }
}

impl Inspection<'_> {
    pub fn role(&self) -> Role {
        let transactions = &self.state.transactions;
        let request =
            if self.to_client { transactions.index(transactions.unanswered) } else { None };
        Role {
            is_server: self.to_client,
            is_inline: self.shared.is_inline(),
            server_port: self.to_server().destination().port(),
            app: self.state.phase.app,
            request: request
                .map_or(Request::Unknown, |index| transactions.summaries[index].request()),
        }
    }

    fn to_server(&self) -> netslice::wire::FlowKey {
        if self.to_client { self.key.reversed() } else { self.key }
    }

    fn logs(&self, event: Event) -> bool {
        self.shared.settings.events.contains(&event)
    }

    /// Notes the protocol that a message seems to have. A flow changes its protocol only by an upgrade.
    pub fn recognise(&mut self, app: App) {
        let takes_it = match (self.state.phase.app, app) {
            (_, App::Unknown) if self.to_client => false,
            (None | Some(App::Unknown), _) => true,
            (Some(App::Http | App::Smtp | App::Ftp), App::Tls | App::Http2) => true,
            _ => false,
        };
        if takes_it {
            self.state.phase.app = Some(app);
        }
        if takes_it && app == App::Http2 {
            self.cx.count("unopened_http2", 1);
        }
    }

    /// Logs the summary at `index`, unless that has been done.
    fn log_summary(&mut self, index: usize) {
        let summary = &mut self.state.transactions.summaries[index];
        let (event, app) = match summary.app {
            _ if std::mem::replace(&mut summary.is_logged, true) => return,
            Some(app @ App::Http) => (Event::Http, app),
            Some(app @ App::Tls) => (Event::Tls, app),
            _ => return,
        };
        if self.logs(event) {
            let record = self.record(self.to_server());
            let summary = &self.state.transactions.summaries[index];
            self.lines.send(self.cx, |out| {
                record.write(app.name(), out, |json| {
                    json.number("tx_id", summary.id);
                    summary.write(json);
                })
            });
        }
    }

    /// Logs the transactions that are still open, and frees them all.
    pub fn end_transactions(&mut self) {
        let count = self.state.transactions.count;
        for id in count.saturating_sub(KEPT)..count {
            if let Some(index) = self.state.transactions.index(id) {
                self.log_summary(index);
            }
        }
        self.state.transactions.summaries = Vec::new();
        self.shared.memory.give_back(std::mem::take(&mut self.state.transactions.charged));
    }

    /// Returns the ID of a new transaction.
    fn add_transaction(&mut self, app: App) -> u64 {
        let id = self.state.transactions.count;
        let index = (id % KEPT) as usize;
        let summaries = &mut self.state.transactions.summaries;
        if summaries.len() <= index {
            summaries.reserve_exact(index + 1 - summaries.len());
            summaries.resize_with(index + 1, Summary::default);
        }
        self.log_summary(index);
        self.state.transactions.summaries[index].restart(id, app);
        self.state.transactions.count += 1;
        id
    }

    fn begin_transaction(&mut self, app: App, is_interim: bool) {
        self.state.phase.app = Some(app);
        let transactions = &self.state.transactions;
        let latest = transactions.current(!self.to_client).filter(|it| it.app == Some(App::Tls));
        let id = match (app, latest) {
            (App::Http, _) if self.to_client && transactions.unanswered < transactions.count => {
                transactions.unanswered
            }
            (App::Tls, Some(handshake)) => handshake.id,
            _ => self.add_transaction(app),
        };
        let transactions = &mut self.state.transactions;
        transactions.current[usize::from(self.to_client)] = Some(id);
        transactions.has_server_hello |= app == App::Tls && self.to_client;
        if app == App::Http && self.to_client && !is_interim {
            transactions.unanswered = id + 1;
        }
    }

    /// The index of the summary of this direction's transaction.
    fn own_summary(&self) -> Option<usize> {
        let transactions = &self.state.transactions;
        transactions.index(transactions.current[usize::from(self.to_client)]?)
    }

    /// The summaries only serve the log, so they go if there is no memory for them.
    fn charge_summaries(&mut self) {
        let transactions = &mut self.state.transactions;
        let used: usize = transactions.summaries.iter().map(Summary::memory).sum();
        match used.checked_sub(transactions.charged) {
            None | Some(0) => {}
            Some(more) if self.shared.memory.take(more) => transactions.charged = used,
            Some(_) => self.end_transactions(),
        }
    }

    /// Takes what a parser has found. Leaves the rules whose buffers now match in the scratch's `rules`.
    /// `raw` is the message itself, if it is DNS.
    pub fn take_found(
        &mut self,
        found: Found,
        (fields, progress): (&mut Fields, &mut Progress),
        raw: &[u8],
        scratch: &mut Scratch,
    ) {
        if let Some(app) = found.begins {
            self.begin_transaction(app, found.is_interim);
            progress.waiting.clear();
            progress.matched.clear();
        }
        if let Some(counter) = found.unopened {
            self.cx.count(counter, 1);
        }
        if found.is_too_long
            && let Some(app) = self.state.phase.app
        {
            self.give_up_on_rest(app);
        }
        if found.has_buffers
            && !found.is_interim
            && let Some(index) = self.own_summary()
        {
            self.state.transactions.summaries[index].note(fields, self.to_client);
            if found.begins == Some(App::Dns) {
                self.note_dns(index, raw, &mut scratch.text);
            }
            self.charge_summaries();
        }
        scratch.rules.clear();
        if found.has_buffers {
            self.match_fields(fields, progress, scratch);
            fields.mark_scanned();
        }
    }

    /// Logs what `found` has completed. `body_len` is that of its message.
    pub fn conclude(&mut self, found: Found, body_len: u64) {
        // A client alone could pretend that a server without TLS had agreed to it.
        let is_encrypted = found.is_encrypted && self.state.transactions.has_server_hello;
        let is_answered = found.ends && self.to_client && !found.is_interim;
        self.state.is_encrypted |= is_encrypted;
        if (is_encrypted || is_answered)
            && let Some(index) = self.own_summary()
        {
            self.state.transactions.summaries[index].length = is_answered.then_some(body_len);
            self.log_summary(index);
        }
    }

    fn note_dns(&mut self, index: usize, message: &[u8], name: &mut Vec<u8>) {
        let summary = &mut self.state.transactions.summaries[index];
        summary.question = Question::of(message, name);
        let id = summary.id;
        if self.logs(Event::Dns) {
            let record = self.record(self.to_server());
            self.lines.send(self.cx, |out| {
                record.write("dns", out, |json| write_event(message, id, name, json))
            });
        }
    }

    /// Recognises the protocol of a UDP datagram. Leaves the rules whose buffers match in the scratch's `rules`.
    pub fn read_datagram(&mut self, payload: &[u8], scratch: &mut Scratch) {
        let ports = [self.key.source().port(), self.key.destination().port()];
        if payload.len() < dns::HEADER || !ports.iter().any(|port| dns::PORTS.contains(port)) {
            if self.state.phase.app.is_none() && !payload.is_empty() {
                self.state.phase.app = Some(App::Unknown);
                if is_quic(payload) {
                    self.cx.count("unopened_quic", 1);
                }
            }
            return;
        }
        let (mut fields, mut progress) = std::mem::take(&mut scratch.datagram);
        fields.wanted = self.set.wanted;
        let is_too_long = !dns::read(payload, &mut fields);
        let found =
            Found { begins: Some(App::Dns), has_buffers: true, is_too_long, ..Found::default() };
        self.take_found(found, (&mut fields, &mut progress), payload, scratch);
        scratch.datagram = (fields, progress);
    }

    fn match_fields(&mut self, fields: &Fields, progress: &mut Progress, scratch: &mut Scratch) {
        let set = self.set;
        let Scratch { rules, hits, transformed: room, .. } = scratch;
        hits.list.clear();
        for (buffer, text) in fields.unscanned() {
            for group in &set.fields[buffer as usize] {
                let bytes = transformed(&group.transforms, text.bytes, room);
                group.prefilter.scan(
                    Haystack::at(text.before, bytes),
                    |it| self.may_apply(it),
                    hits,
                );
            }
        }
        rules.extend(hits.rules().filter(|&index| self.may_apply(index)));
        rules.append(&mut progress.waiting);
        rules.sort_unstable();
        rules.dedup();
        let present = fields.present();
        rules.retain(|&index| {
            let compiled = &set.rules[index as usize];
            let id = compiled.rule.info.id();
            if progress.matched.contains(&id) {
                return false;
            }
            let holds =
                present.has_all(compiled.buffers) && self.fields_hold(compiled, fields, room);
            if holds {
                progress.matched.push(id);
            } else if compiled.has_late_fields {
                progress.waiting.push(index);
            }
            holds
        });
    }

    fn fields_hold(
        &mut self,
        compiled: &CompiledRule,
        fields: &Fields,
        room: &mut [Vec<u8>; 2],
    ) -> bool {
        let mut evaluation = Evaluation::new();
        let mut is_exhausted = false;
        let holds =
            compiled.rule.chains.iter().filter(|chain| chain.buffer.is_field()).all(|chain| {
                fields.all(chain.buffer).any(|text| {
                    let bytes = transformed(&chain.transforms, text.bytes, room);
                    let holds =
                        evaluation.chain_holds(&chain.steps, InspectedBytes { bytes, ..text });
                    is_exhausted |= evaluation.is_exhausted();
                    holds
                })
            });
        if !holds && is_exhausted {
            self.give_up_on_rule(&compiled.rule, compiled.decides_drop);
        }
        holds
    }
}
