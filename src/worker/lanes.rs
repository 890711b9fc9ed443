//! Shares a replica's slots for isolated work among the lanes.
//!
//! A lane may take a slot only while more are free than it and its handlers already hold. So a
//! handler that hangs takes four of the eight, a second one takes two, and a third takes one.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::lane::{Lane, Work, short_name};
use super::scan_start::OVERLAP;
use crate::billing::Timestamp;

pub const SLOTS: usize = 8;
/// After this long in one handler, a slot counts against that handler alone.
const STUCK_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Lanes {
    board: Mutex<Board>,
    /// A slot may be able to start something.
    pub changed: Notify,
}

#[derive(Default)]
struct Board {
    lanes: HashMap<Lane, Progress>,
    slots: [Option<Occupant>; SLOTS],
    /// Rises with each use, to say which of two things came first.
    tick: u64,
}

#[derive(Default)]
struct Progress {
    /// The last tick at which it was known to have work. `None` once a later claim found none.
    due_at: Option<u64>,
    served_at: u64,
    scan_start: Option<Timestamp>,
}

struct Occupant {
    lane: Lane,
    /// Where its event was claimed, if that was another lane.
    came_from: Option<Work>,
    in_handler: Option<(String, Instant)>,
}

impl Occupant {
    fn counts_against(&self, work: &Work) -> bool {
        let shared = |name: &String| {
            work.handlers().iter().any(|other| short_name(other) == short_name(name))
        };
        self.lane.work == *work
            || match &self.in_handler {
                Some((name, since)) if since.elapsed() > STUCK_AFTER => shared(name),
                _ => {
                    self.came_from.as_ref() == Some(work)
                        || self.lane.work.handlers().iter().any(shared)
                }
            }
    }
}

impl Board {
    fn next_tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    fn has_room(&self, lane: &Lane, slot: usize) -> bool {
        let others =
            || self.slots.iter().enumerate().filter(|(at, _)| *at != slot).flat_map(|(_, one)| one);
        let free = SLOTS - others().count();
        let held = others().filter(|other| other.counts_against(&lane.work)).count();
        let one_at_a_time = lane.retrying || lane.work == Work::Blocked;
        free > held
            && !(one_at_a_time && others().any(|other| other.lane == *lane))
            // The last slot is for first attempts.
            && !(lane.retrying && free == 1)
    }
}

impl Lanes {
    /// `oldest` is when its oldest event was due, if a scan from the start has found that.
    pub fn mark_due(&self, lane: Lane, oldest: Option<Timestamp>) {
        let mut board = self.board.lock().unwrap();
        let tick = board.next_tick();
        let progress = board.lanes.entry(lane).or_default();
        progress.due_at = Some(tick);
        if let Some(oldest) = oldest {
            progress.scan_start =
                Some(progress.scan_start.map_or(oldest, |start| start.min(oldest)));
        }
        self.changed.notify_one();
    }

    /// Gives the slot to the lane that has waited longest, among those with work and room.
    pub fn take(&self, index: usize) -> Option<Slot<'_>> {
        let mut board = self.board.lock().unwrap();
        let ready = board
            .lanes
            .iter()
            .filter(|(lane, one)| one.due_at.is_some() && board.has_room(lane, index));
        let lane = ready.min_by_key(|(_, progress)| progress.served_at)?.0.clone();
        let taken_at = board.next_tick();
        board.slots[index] =
            Some(Occupant { lane: lane.clone(), came_from: None, in_handler: None });
        let progress = board.lanes.get_mut(&lane)?;
        progress.served_at = taken_at;
        Some(Slot { lanes: self, index, taken_at, scan_start: progress.scan_start, lane })
    }
}

/// Dropping it frees it.
pub struct Slot<'a> {
    lanes: &'a Lanes,
    index: usize,
    taken_at: u64,
    /// The lane from which to claim.
    pub lane: Lane,
    pub scan_start: Option<Timestamp>,
}

impl Slot<'_> {
    fn progress(&self, update: impl FnOnce(&mut Progress)) {
        update(self.lanes.board.lock().unwrap().lanes.entry(self.lane.clone()).or_default());
    }

    pub fn found_nothing(&self) {
        self.progress(|progress| _ = progress.due_at.take_if(|due_at| *due_at < self.taken_at));
    }

    /// There may be more, so another slot is asked to look.
    pub fn found(&self, due_at: Timestamp) {
        self.progress(|progress| progress.scan_start = Some(due_at - OVERLAP));
        self.lanes.changed.notify_one();
    }

    /// Another slot may have found nothing only because this one's work stood in its way.
    pub fn finished(&self) {
        let mut board = self.lanes.board.lock().unwrap();
        let tick = board.next_tick();
        board.lanes.entry(self.lane.clone()).or_default().due_at = Some(tick);
    }

    /// For an event that turns out to belong to another lane. Returns false if that has no room.
    pub fn switch_to(&self, work: &Work) -> bool {
        let lane = Lane { work: work.clone(), retrying: self.lane.retrying };
        let mut board = self.lanes.board.lock().unwrap();
        let has_room = lane == self.lane || board.has_room(&lane, self.index);
        if has_room {
            board.slots[self.index] =
                Some(Occupant { lane, came_from: Some(self.lane.work.clone()), in_handler: None });
        }
        has_room
    }

    pub fn enter(&self, handler: &str) {
        if let Some(occupant) = &mut self.lanes.board.lock().unwrap().slots[self.index] {
            occupant.in_handler = Some((handler.into(), Instant::now()));
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.lanes.board.lock().unwrap().slots[self.index] = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Marks a lane as due, and takes as many slots as it is given. They are never freed.
    fn flood(lanes: &Lanes, handlers: &[&str], retrying: bool) -> usize {
        lanes.mark_due(Lane { work: Work::for_handlers(handlers.iter().copied()), retrying }, None);
        let free: Vec<usize> =
            (0..SLOTS).filter(|&at| lanes.board.lock().unwrap().slots[at].is_none()).collect();
        free.into_iter().filter_map(|at| lanes.take(at)).map(std::mem::forget).count()
    }

    #[test]
    fn each_hanging_handler_takes_half_of_what_is_left() {
        let lanes = Lanes::default();
        assert_eq!(["a", "b", "c"].map(|name| flood(&lanes, &[name], false)), [4, 2, 1]);
    }

    #[test]
    fn a_handler_gains_no_slots_by_being_in_several_lanes() {
        let lanes = Lanes::default();
        assert_eq!(["a", "b", "c"].map(|name| flood(&lanes, &[name, "hanging"], false)), [4, 0, 0]);
    }

    #[test]
    fn retries_get_one_slot_for_each_lane_and_never_the_last() {
        let lanes = Lanes::default();
        let taken =
            ["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| flood(&lanes, &[name], true));
        assert_eq!(taken, [1, 1, 1, 1, 1, 1, 1, 0]);
        assert_eq!(flood(&lanes, &["fresh"], false), 1);
    }
}
