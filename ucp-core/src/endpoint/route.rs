//! The route cache: which operations may skip the queue, because nothing is ahead of them that they
//! could pass. [`Ep::publish`] alone opens a route.

use super::{Env, Ep, Life};
use crate::{link::Class, protocol::Association};

#[derive(Default)]
pub(super) struct RouteCache {
    /// The peer's id while gets and unordered messages may be appended to the link, and otherwise zero.
    reads: u64,
    /// The same for every other operation.
    writes: u64,
    /// The same for mapped memory, once no ordered record is unapplied.
    mapped: u64,
    /// It is open, and has nothing queued or in flight on a device.
    is_clear: bool,
    /// The highest class of record that flushes and the mapped route know to be unapplied, or zero.
    noted: u8,
    /// The timer counts the endpoint.
    has_backlog: bool,
}

impl Ep {
    /// Brings the cache, and the flags of the mapped route, up to date.
    #[inline(never)]
    pub(super) fn publish(&mut self, env: &mut Env) {
        let association = self.paths.association();
        let is_clear = matches!(self.life, Life::Open)
            && self.queue.is_empty()
            && self.paths.lanes.are_settled()
            && !self.paths.awaits_partner();
        let peer = self.paths.peer().filter(|_| is_clear).map_or(0, |peer| peer.context.bits());
        // Until it has a connection, nobody is watching for the peer's death.
        let is_watched = association.is_some() || !self.paths.lanes.is_empty();
        let is_appendable = association
            .is_some_and(|it| it.is_introduced() && !(it.has_news() && self.paths.is_draining()));
        let has_backlog =
            self.queue.has_copies() || association.is_some_and(|it| it.link.has_backlog());
        if has_backlog != self.route.has_backlog {
            env.res.ifaces.timer.count_backlog(has_backlog);
        }
        let open = |is_open| if is_open { peer } else { 0 };
        let (reads, mapped) = (open(is_appendable), open(is_watched));
        self.route = RouteCache { reads, mapped, is_clear, has_backlog, writes: 0, noted: 0 };
        self.publish_records(env);
    }

    /// The part of that which changes as records are written and acknowledged.
    #[inline(always)]
    pub(super) fn publish_records(&mut self, env: &Env) {
        let (association, route) = (self.paths.association(), &mut self.route);
        let unapplied = match association.filter(|it| !it.is_settled()) {
            None => 0,
            Some(it) if it.has_applied(it.link.last_ordered()) => Class::Unordered as u8,
            Some(_) => Class::Ordered as u8,
        };
        let is_quiet = route.is_clear && unapplied == 0;
        self.flags
            .publish(is_quiet, if unapplied < Class::Ordered as u8 { route.mapped } else { 0 });
        let has_open_get = association.is_some_and(|it| it.requester.has_open_get());
        route.writes = if has_open_get { 0 } else { route.reads };
        let is_noted = unapplied > 0 && env.flushes.is_dirty(self.paths.conn());
        route.noted = if is_noted { unapplied } else { 0 };
        let is_busy =
            !is_quiet || association.is_some_and(|it| it.offers() != (0, 0) || it.calls() > 0);
        self.age.update(is_busy.then(|| association.map_or(0, |it| it.link.acknowledged())));
    }

    /// Closes every route until the endpoint is next advanced.
    pub(crate) fn close_routes(&mut self) {
        self.flags.publish(false, 0);
        self.route = RouteCache { has_backlog: self.route.has_backlog, ..RouteCache::default() };
    }

    /// A worker flush has taken it off the list of those with work, so its next record needs a note.
    pub(crate) fn note_flushed(&mut self) {
        self.route.noted = 0;
    }

    /// Whether all that it has under way is records, and none of those waits for room.
    pub(crate) fn only_streams(&self) -> bool {
        self.route.reads != 0 && !self.route.has_backlog
    }

    /// The association, if an operation may be appended to it. `access_id` is that of the operation's
    /// key, if it has one.
    #[inline]
    pub(crate) fn appendable(
        &mut self,
        access_id: Option<u64>,
        is_write: bool,
    ) -> Option<Appending<'_>> {
        let open_to = if is_write { self.route.writes } else { self.route.reads };
        if !access_id.map_or(open_to != 0, |access_id| access_id == open_to) {
            return None;
        }
        Some(Appending { association: self.paths.association_mut()?, noted: &self.route.noted })
    }

    /// A fence with nothing before it would otherwise come to stand after the operation just posted.
    fn drop_idle_fence(&mut self, env: &Env) {
        if self.flags.was_left_quiet() {
            self.paths.take_fence(env.fence_epoch);
        }
    }

    /// After a call that took the general path: sends off what it has written, and has the next worker
    /// flush cover it. The caller advances the endpoint next.
    pub(crate) fn note_operation(&mut self, env: &mut Env) {
        self.drop_idle_fence(env);
        if let Some(it) = self.paths.association_mut() {
            // A failure is the link's news.
            let _ = it.link.send_off(&mut env.res.ifaces, &mut env.res.requests);
        }
        if !self.is_settled() {
            env.flushes.mark_dirty(self.paths.conn());
        }
    }

    /// The same after an append, which can only close routes. The caller advances the endpoint only
    /// after `false`.
    #[inline(always)]
    pub(crate) fn note_append(&mut self, class: Class, env: &mut Env) -> bool {
        if self.route.noted < class as u8 {
            self.route.noted = class as u8;
            self.drop_idle_fence(env);
            self.flags.note_record(class == Class::Ordered);
            env.flushes.mark_dirty(self.paths.conn());
        }
        let Some(Association { link, requester, .. }) = self.paths.association_mut() else {
            return false;
        };
        if requester.has_open_get() {
            self.route.writes = 0;
        }
        self.age.update(Some(link.acknowledged()));
        link.send_off(&mut env.res.ifaces, &mut env.res.requests).is_ok() && link.is_flowing()
    }
}

/// An association that a call may append one record to.
pub(crate) struct Appending<'a> {
    pub(crate) association: &'a mut Association,
    noted: &'a u8,
}

impl Appending<'_> {
    /// That record's class, if it needs [`Ep::note_append`].
    #[inline]
    pub(crate) fn note(&self, class: Class) -> Option<Class> {
        (*self.noted < class as u8 || self.association.link.needs_send_off()).then_some(class)
    }
}
