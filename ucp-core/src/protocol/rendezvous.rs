//! Rendezvous: a message is only offered, and its data stay with the sender until the receiver has a
//! buffer. Then the receiver pulls them, and they come in pieces straight from one buffer to the other.
//! Where both have a device for it, that [reads](super::read) them first. From a sender on this host that is
//! slow to answer, the receiver [copies](super::direct) them itself.

use std::collections::VecDeque;

use slab::Slab;
use uct_core::{ConnId, ErrorKind, Reader};

use super::{
    Payload, Peer, Reads, Receive,
    direct::{Choice, Copied, Copying, Seal, Source},
    payload::PartialReceive,
    read::{self, Exposer, Exposure, Keys, MAX_KEYS_LEN, MAX_READS, READ_FROM, Read},
};
use crate::{
    error::{Error, Result},
    ids::PeerId,
    link::{Iface, Ifaces, Lane, Link},
    memory::{Cursor, Local},
    request::{RequestId, Requests},
    wire::{Head, Kind, MAX_OFFERS, Refusal, flag},
};

/// An offer, at its receiver. It is answered once.
#[derive(Debug)]
pub(crate) struct IncomingOffer {
    pub(crate) conn: ConnId,
    pub(crate) peer: PeerId,
    /// All its data, or none.
    pub(crate) brought: Vec<u8>,
    id: u64,
    pub(crate) len: usize,
    keys: Keys,
    source: Source,
    /// The program knows of it.
    pub(super) is_probed: bool,
}

impl IncomingOffer {
    /// Whether its receive needs nothing more of the sender.
    pub(crate) fn has_all_data(&self) -> bool {
        self.brought.len() == self.len
    }
}

/// What a receiver says of an offer.
#[derive(Clone, Copy)]
pub(super) enum Answer {
    /// A device or the receiver is reading it, and another answer will follow.
    Reading,
    /// It wants the bytes from this offset on.
    Pull(u64),
    /// It wants none. The sender succeeds if the code is zero.
    Done(i32),
}

impl Answer {
    /// Says whether there was room.
    fn write(self, id: u64, link: &mut Link, ifaces: &mut Ifaces) -> Result<bool> {
        let (head, word) = match self {
            Self::Reading => (Head::new(Kind::Pull, flag::READING, 0), 0),
            Self::Pull(from) => (Head::bare(Kind::Pull), from),
            Self::Done(code) => (Head::bare(Kind::Done), code as u64),
        };
        link.write_words(head, [id, word], ifaces)
    }
}

#[cold]
pub(crate) fn offer_withdrawn() -> Error {
    Error::new(ErrorKind::PeerClosed, "the sender's endpoint ended before its data came")
}

struct Offered {
    request: Option<RequestId>,
    data: Cursor,
    exposure: Exposure,
    is_sealed: bool,
    is_being_read: bool,
}

impl Offered {
    fn finish(self, outcome: Result<()>, requests: &mut Requests) {
        drop(self.exposure);
        requests.retire(self.request, self.data);
        requests.settle(self.request, outcome);
    }
}

/// The offers that this end has made.
#[derive(Default)]
pub(super) struct Outbound {
    unanswered: Slab<Offered>,
    /// How many of those are being read.
    being_read: usize,
    pub(super) exposer: Exposer,
    /// From the first offer on that the peer could copy.
    seal: Option<Seal>,
    /// Oldest first, each with the length of its pieces.
    pulled: VecDeque<(Offered, usize)>,
    /// The position after the last piece that was sent. It is no operation, so no flush waits for it.
    pub(super) last_piece: u64,
    /// They have been withdrawn, so answers that still come mean nothing.
    is_void: bool,
}

impl Outbound {
    /// How many wait to be taken, and how many have been and aren't over.
    pub(super) fn counts(&self) -> (usize, usize) {
        (self.unanswered.len() - self.being_read, self.pulled.len() + self.being_read)
    }

    pub(super) fn pulled(&self) -> usize {
        self.pulled.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.unanswered.len() < MAX_OFFERS
    }

    pub(super) fn next_id(&self) -> u64 {
        self.unanswered.vacant_key() as u64
    }

    /// Takes an offer that has brought its data.
    pub(super) fn await_answer(&mut self, request: Option<RequestId>) {
        let (data, exposure) = (Local::EMPTY.into(), Exposure::new());
        self.unanswered.insert(Offered {
            request,
            data,
            exposure,
            is_sealed: false,
            is_being_read: false,
        });
    }

    /// Returns what tells the receiver of the offer.
    pub(super) fn insert(
        &mut self,
        request: Option<RequestId>,
        data: Cursor,
        (link, ifaces): (&Link, &[Iface]),
        requests: &mut Requests,
    ) -> Vec<u8> {
        let bytes = data.whole().filter(|_| ifaces[link.iface()].caps.reads_peers);
        if bytes.is_some() && self.seal.is_none() {
            self.seal = Seal::new();
        }
        let source = bytes.zip(self.seal.as_ref()).map(|(bytes, seal)| seal.source_of(bytes));
        let (is_sealed, source) = (source.is_some(), source.unwrap_or_default());
        let words = [self.next_id(), data.len() as u64, source.data, source.seal_at, source.seal];
        let mut description = words.map(u64::to_le_bytes).concat();
        let exposure = match self.unanswered.len() < MAX_READS {
            true => self.exposer.expose(&data, &mut description, ifaces),
            false => Exposure::new(),
        };
        requests.add_piece(request);
        self.unanswered.insert(Offered {
            request,
            data,
            exposure,
            is_sealed,
            is_being_read: false,
        });
        description
    }

    pub(super) fn holds(&self, request: RequestId) -> bool {
        let pulled = self.pulled.iter().map(|it| &it.0);
        self.unanswered.iter().map(|it| it.1).chain(pulled).any(|it| it.request == Some(request))
    }

    pub(super) fn on_answer(
        &mut self,
        id: u64,
        answer: Answer,
        link: &Link,
        requests: &mut Requests,
    ) -> Result<()> {
        let Some(offered) = self.unanswered.get_mut(id as usize) else {
            let unknown = || Error::broken_protocol("it answered an offer that wasn't made");
            return if self.is_void { Ok(()) } else { Err(unknown()) };
        };
        match answer {
            Answer::Reading
                if (offered.is_sealed || !offered.exposure.is_empty())
                    && !offered.is_being_read =>
            {
                offered.is_being_read = true;
                self.being_read += 1;
                return Ok(());
            }
            Answer::Pull(0) | Answer::Done(_) => {}
            Answer::Pull(from)
                if offered.is_being_read
                    && !offered.exposure.is_empty()
                    && from < offered.data.len() as u64 => {}
            _ => {
                return Err(Error::broken_protocol("it read an offer in a way that it can't have"));
            }
        }
        let mut offered = self.unanswered.remove(id as usize);
        self.being_read -= usize::from(offered.is_being_read);
        match answer {
            Answer::Pull(from) if offered.data.len() > 0 => {
                if !offered.exposure.is_empty() {
                    self.exposer.note_pull(from > 0);
                    offered.data.advance(from as usize);
                }
                let piece_len = link.piece_len(offered.data.len());
                self.pulled.push_back((offered, piece_len));
            }
            Answer::Reading | Answer::Pull(_) | Answer::Done(0) => offered.finish(Ok(()), requests),
            Answer::Done(code) => {
                let error =
                    Error::with_code(ErrorKind::Refused, "the receiver refused the message", code);
                offered.finish(Err(error), requests);
            }
        }
        Ok(())
    }

    /// Sends the next piece that was pulled, and says how many bytes that was; `None` if it can't.
    pub(super) fn send_next(
        &mut self,
        link: &mut Link,
        ifaces: &mut Ifaces,
        requests: &mut Requests,
    ) -> Result<Option<usize>> {
        let Some((Offered { request, data, .. }, piece_len)) = self.pulled.front_mut() else {
            return Ok(None);
        };
        data.join(*piece_len);
        let piece = requests.next_bytes(data, *piece_len)?;
        let len = piece.len();
        if len == 0 || !link.write(Head::bare(Kind::Bulk), piece, ifaces)? {
            return Ok(None);
        }
        link.count_bytes(len);
        self.last_piece = link.position();
        data.advance(len);
        if data.len() == 0 {
            request.inspect(|&request| link.await_departure(request, requests));
            self.pulled.pop_front().into_iter().for_each(|it| it.0.finish(Ok(()), requests));
        }
        Ok(Some(len))
    }

    /// From here on, the peer trusts no copy that it makes of an offer so far.
    pub(super) fn break_seal(&mut self) {
        self.seal = None;
    }

    /// Ends every offer that isn't on its way in full.
    pub(super) fn withdraw(&mut self, error: &Error, requests: &mut Requests) {
        self.break_seal();
        (self.is_void, self.being_read) = (true, 0);
        let pulled = self.pulled.drain(..).map(|it| it.0);
        self.unanswered
            .drain()
            .chain(pulled)
            .for_each(|it| it.finish(Err(error.clone()), requests));
    }
}

/// Where the bytes of a pull go.
enum Target {
    Receive(PartialReceive),
    /// To a message that waits for them before it is handled.
    Held {
        left: usize,
    },
}

/// The offers that this end has been made.
#[derive(Default)]
pub(super) struct Inbound {
    /// Those that the sender hasn't been answered yet.
    open: usize,
    /// Each with its offer's id.
    answers: VecDeque<(u64, Answer)>,
    pub(super) reads: Reads,
    copies: VecDeque<Copying>,
    /// The count of polls when a call last took an offer. A copy never ends within that call: programs rely on a
    /// rendezvous to end later, and on the call to be quick.
    pub(super) copy_after_poll: u64,
    choice: Choice,
    pulls: VecDeque<Target>,
    /// A close waits, so no other read or copy starts.
    is_closing: bool,
    /// How many more have to end before it does.
    awaited: Option<usize>,
    is_void: bool,
}

impl Inbound {
    /// Five words, and then the keys.
    pub(super) const MAX_DESCRIPTION: usize = 40 + MAX_KEYS_LEN;

    pub(super) fn open(&self) -> usize {
        self.open
    }

    pub(super) fn pulls(&self) -> usize {
        self.pulls.len() + self.reads() + self.copies()
    }

    pub(super) fn copies(&self) -> usize {
        self.copies.len()
    }

    pub(super) fn reads(&self) -> usize {
        self.reads.0.len()
    }

    /// Whether data have yet to come, for as many offers as had been taken at the first call that found none
    /// being read or copied. From then on they end in order.
    pub(super) fn holds_up_close(&mut self) -> bool {
        let taken = self.pulls();
        self.is_closing = true;
        self.reads() + self.copies() > 0 || (*self.awaited.get_or_insert(taken) > 0 && taken > 0)
    }

    pub(super) fn answers(&self) -> usize {
        self.answers.len()
    }

    pub(super) fn admit_described(
        &mut self,
        description: &[u8],
        from: &Peer,
        ifaces: &[Iface],
    ) -> Result<IncomingOffer, Refusal> {
        let mut reader = Reader::new(description, "offer");
        let [Ok(id), Ok(len), Ok(data), Ok(seal_at), Ok(seal)] = [(); 5].map(|()| reader.u64())
        else {
            return Err(Refusal::Malformed);
        };
        let len = isize::try_from(len).map_err(|_| Refusal::Malformed)? as usize;
        let keys =
            read::unpack_keys(&description[40..], len, ifaces).map_err(|_| Refusal::Malformed)?;
        let source = Source { data, seal_at, seal };
        Ok(IncomingOffer { keys, source, ..self.admit(id, len, from)? })
    }

    pub(super) fn admit(
        &mut self,
        id: u64,
        len: usize,
        from: &Peer,
    ) -> Result<IncomingOffer, Refusal> {
        if self.open >= MAX_OFFERS {
            return Err(Refusal::Malformed);
        }
        self.open += 1;
        let (brought, keys, source) = Default::default();
        Ok(IncomingOffer {
            conn: from.conn,
            peer: from.id,
            brought,
            id,
            len,
            keys,
            source,
            is_probed: false,
        })
    }

    /// Ends an offer with none of its data. The sender succeeds if `code` is zero.
    pub(super) fn decline(&mut self, offer: &IncomingOffer, code: i32) {
        if !self.is_void {
            self.answers.push_back((offer.id, Answer::Done(code)));
        }
    }

    /// The refusal waits among the answers to offers, and counts against their limit.
    pub(super) fn refuse_call(&mut self, number: u64) {
        self.open += 1;
        self.answers.push_back((number, Answer::Done(0)));
    }

    pub(super) fn take(
        &mut self,
        offer: &IncomingOffer,
        tag: u64,
        receive: Receive,
        requests: &mut Requests,
    ) {
        match receive.matched(offer.len, tag, requests) {
            Some(receive) if self.is_void => receive.finish(Err(offer_withdrawn()), requests),
            Some(receive) if self.may_read(offer, &receive.cursor) => {
                self.answers.push_back((offer.id, Answer::Reading));
                self.reads.0.push_back(Read::new(offer.id, offer.len, offer.keys.clone(), receive));
            }
            Some(receive) if self.should_copy(offer, &receive.cursor) => {
                self.answers.push_back((offer.id, Answer::Reading));
                self.copies.push_back(Copying::new(offer.id, offer.len, offer.source, receive));
            }
            Some(receive) if offer.len > 0 => self.pull(offer.id, 0, offer.len, receive),
            receive => {
                self.decline(offer, 0);
                receive.into_iter().for_each(|receive| receive.finish(Ok(()), requests));
            }
        }
    }

    fn may_read(&self, offer: &IncomingOffer, into: &Cursor) -> bool {
        !(offer.keys.is_empty() || self.is_closing)
            && offer.len >= READ_FROM
            && into.is_contiguous()
            && into.local().is_lendable()
            && self.reads() < MAX_READS
    }

    fn should_copy(&mut self, offer: &IncomingOffer, into: &Cursor) -> bool {
        offer.len > 0
            && into.is_contiguous()
            && !self.is_closing
            && self.choice.copies(offer.source, offer.len, self.pulls.is_empty())
    }

    /// Gives the offers that are being copied a turn. It pulls those that can't be. A receive ends only once its
    /// answer has been written, since the program needn't call again.
    #[inline(never)]
    pub(super) fn copy(
        &mut self,
        link: &mut Link,
        ifaces: &mut Ifaces,
        requests: &mut Requests,
    ) -> Result<()> {
        if ifaces.polls() == self.copy_after_poll {
            ifaces.retry(link.conn());
            return Ok(());
        }
        let mut spent = 0;
        while self.answers.is_empty()
            && let Some(oldest) = self.copies.front_mut()
        {
            let copied = oldest.go_on(&mut spent, link, ifaces);
            if copied == Copied::Some {
                ifaces.retry(link.conn());
            }
            let has_ended = copied == Copied::Failed
                || (copied == Copied::All && Answer::Done(0).write(oldest.id, link, ifaces)?);
            let Some(ended) = self.copies.pop_front_if(|_| has_ended) else { break };
            if copied == Copied::All {
                self.open -= 1;
                ended.receive.finish(Ok(()), requests);
            } else {
                self.choice.on_failure();
                self.pull(ended.id, 0, ended.len, ended.receive);
                self.send_answers(link, ifaces)?;
            }
        }
        Ok(())
    }

    fn pull(&mut self, id: u64, from: usize, len: usize, receive: Receive) {
        self.answers.push_back((id, Answer::Pull(from as u64)));
        self.pulls.push_back(Target::Receive(PartialReceive::new(Some(receive), len - from)));
    }

    /// Pulls the rest of each offer that the devices are done with, and says whether there was one.
    pub(super) fn pull_after_reads(&mut self, lanes: &[Lane]) -> bool {
        let before = self.reads();
        while let Some(mut read) = self.reads.pop_ended(lanes) {
            let from = read.posted.min(read.len - 1);
            read.receive.cursor.advance(from);
            self.pull(read.id, from, read.len, read.receive);
        }
        self.reads() < before
    }

    /// Pulls an offer, which isn't empty, for a message that is held meanwhile.
    pub(super) fn take_for_held(&mut self, offer: &IncomingOffer) {
        self.answers.push_back((offer.id, Answer::Pull(0)));
        self.pulls.push_back(Target::Held { left: offer.len });
    }

    pub(super) fn send_answers(&mut self, link: &mut Link, ifaces: &mut Ifaces) -> Result<()> {
        while let Some(&(id, answer)) = self.answers.front() {
            if !answer.write(id, link, ifaces)? {
                break;
            }
            self.answers.pop_front();
            self.open -= usize::from(!matches!(answer, Answer::Reading));
        }
        Ok(())
    }

    /// Takes the next bytes of the oldest pull. `held` is the oldest held message that lacks some.
    pub(super) fn on_bulk(
        &mut self,
        payload: &mut Payload<'_>,
        held: Option<&mut Vec<u8>>,
        requests: &mut Requests,
    ) -> Result<()> {
        self.choice.on_pulled_data();
        let is_whole = match (self.pulls.front_mut(), held) {
            (Some(Target::Receive(receive)), _) if payload.len() <= receive.left() => {
                receive.take(payload, requests)
            }
            (Some(Target::Held { left }), Some(bytes)) if payload.len() <= *left => {
                *left -= payload.append_to(bytes).map_err(Refusal::error)?;
                *left == 0
            }
            _ => return Err(Error::broken_protocol("it sent data that weren't pulled")),
        };
        if is_whole {
            self.pulls.pop_front();
            self.awaited = self.awaited.map(|it| it.saturating_sub(1));
        }
        Ok(())
    }

    pub(super) fn recall(&mut self, request: RequestId, error: &Error, requests: &mut Requests) {
        for target in &mut self.pulls {
            if let Target::Receive(receive) = target {
                receive.recall(request, error, requests);
            }
        }
        let at = self.copies.iter().position(|it| it.receive.request == request);
        if let Some(Copying { id, receive, .. }) = at.and_then(|at| self.copies.remove(at)) {
            self.answers.push_back((id, Answer::Done(0)));
            receive.finish(Err(error.clone()), requests);
        }
    }

    /// No more data will come.
    pub(super) fn void(&mut self, error: &Error, requests: &mut Requests) {
        let Self { reads, copies, pulls, .. } =
            std::mem::replace(self, Self { is_void: true, ..Self::default() });
        let copies = copies.into_iter().map(|it| it.receive);
        for receive in reads.0.into_iter().map(|it| it.receive).chain(copies) {
            receive.finish(Err(error.clone()), requests);
        }
        for target in pulls {
            if let Target::Receive(mut receive) = target {
                receive.end(Err(error.clone()), requests);
            }
        }
    }
}
