//! Whose jobs run next, and how many at once.
//!
//! A backlog may start a run only while more are free than it has going. So a handler that hangs
//! takes four of eight, a second one takes two, and a third takes one. Runs count as a backlog's own
//! if they call only handlers that it calls too, since whatever holds those up would hold it up.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Bookmark;
use crate::replica::context::Backlog;

const JOBS_PER_RUN_MAX: usize = 128;
/// Few large runs cost less than many small ones, so a run that is younger than this gets no company.
pub const GATHER: Duration = Duration::from_millis(25);

pub struct Pace {
    backlogs: HashMap<Backlog, Progress>,
    free: usize,
    /// Rises with each run and each wake-up, to say which of two came first.
    tick: u64,
}

struct Progress {
    handlers: Vec<String>,
    is_due: bool,
    woken_at: u64,
    served_at: u64,
    last_began: Instant,
    running: usize,
    size: usize,
    bookmark: Bookmark,
}

impl Progress {
    fn is_gathering(&self) -> bool {
        self.is_due && self.running > 0 && self.size > 1 && self.last_began.elapsed() < GATHER
    }
}

/// Leave to claim some jobs.
pub struct Turn {
    pub backlog: Backlog,
    pub size: usize,
    pub bookmark: Bookmark,
    began_at: u64,
}

pub enum Ending {
    /// It found no jobs, or could not look.
    Idle,
    /// All the jobs that it could take ended quickly.
    Quick,
    /// It did its jobs, but says nothing for taking more.
    Done,
    /// It had this many jobs, and was rolled back.
    Failed(usize),
}

impl Pace {
    pub fn new(runs_max: usize) -> Self {
        Self { backlogs: HashMap::new(), free: runs_max, tick: 0 }
    }

    pub fn wake(&mut self, backlog: Backlog, handlers: Vec<String>) {
        // One job at first, and so with its attempt on record: it may be what killed the last process.
        let new = Progress {
            handlers,
            is_due: true,
            woken_at: 0,
            served_at: 0,
            last_began: Instant::now(),
            running: 0,
            size: 1,
            bookmark: None,
        };
        let progress = self.backlogs.entry(backlog).or_insert(new);
        self.tick += 1;
        (progress.is_due, progress.woken_at) = (true, self.tick);
    }

    /// The backlog that has waited longest, among those with work and room. Retries run one at a
    /// time, and leave the last run to first attempts.
    pub fn next(&mut self) -> Option<Turn> {
        let ready =
            self.backlogs.iter().filter(|(backlog, one)| one.is_due && self.has_room(backlog, one));
        let backlog = ready.min_by_key(|(_, one)| one.served_at)?.0.clone();
        let progress = self.backlogs.get_mut(&backlog)?;
        (self.free, self.tick) = (self.free - 1, self.tick + 1);
        (progress.is_due, progress.served_at, progress.running) =
            (false, self.tick, progress.running + 1);
        progress.last_began = Instant::now();
        let size = if backlog.alone { 1 } else { progress.size };
        Some(Turn { backlog, size, bookmark: progress.bookmark.clone(), began_at: self.tick })
    }

    fn has_room(&self, backlog: &Backlog, progress: &Progress) -> bool {
        let is_alike = |(other, theirs): &(&Backlog, &Progress)| {
            other.recipient == backlog.recipient
                || !theirs.handlers.is_empty()
                    && theirs.handlers.iter().all(|name| progress.handlers.contains(name))
        };
        let going: usize = self.backlogs.iter().filter(is_alike).map(|(_, one)| one.running).sum();
        self.free > going
            && match backlog.alone {
                true => progress.running == 0 && self.free > 1,
                false => !progress.is_gathering(),
            }
    }

    /// Whether `next` may have more to give after `GATHER`.
    pub fn is_gathering(&self) -> bool {
        self.backlogs.values().any(Progress::is_gathering)
    }

    pub fn end(&mut self, turn: Turn, ending: Ending) {
        let progress = self.backlogs.get_mut(&turn.backlog).expect("it had a turn");
        (self.free, progress.running, progress.bookmark) =
            (self.free + 1, progress.running - 1, turn.bookmark);
        match ending {
            Ending::Idle => return,
            Ending::Quick if turn.size == progress.size => {
                progress.size = JOBS_PER_RUN_MAX.min(turn.size * 2)
            }
            Ending::Quick | Ending::Done => {}
            Ending::Failed(jobs) => {
                (progress.size, progress.is_due) =
                    (progress.size.min(turn.size.min(jobs) / 2).max(1), true)
            }
        }
        // A claim may have found nothing meanwhile only because this run's jobs stood in its way.
        progress.is_due |= progress.woken_at > turn.began_at;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backlog(name: &str, alone: bool) -> Backlog {
        Backlog { recipient: name.into(), alone }
    }

    /// How many runs a backlog is given if none of them ends.
    fn flood(pace: &mut Pace, name: &str, alone: bool) -> usize {
        let next = || {
            pace.wake(backlog(name, alone), name.split(',').map(String::from).collect());
            pace.next()
        };
        std::iter::from_fn(next).count()
    }

    #[test]
    fn each_hanging_handler_takes_half_of_what_is_left() {
        let mut pace = Pace::new(8);
        assert_eq!(["a", "b", "c"].map(|name| flood(&mut pace, name, false)), [4, 2, 1]);
    }

    #[test]
    fn a_handler_gains_no_runs_through_its_retries_or_by_being_in_several_lists() {
        let mut pace = Pace::new(8);
        assert_eq!(flood(&mut pace, "hanging", true), 1);
        let taken =
            ["hanging", "hanging,a", "hanging,b"].map(|names| flood(&mut pace, names, false));
        assert_eq!(taken, [3, 0, 0]);
    }

    #[test]
    fn retries_get_one_run_for_each_recipient_and_never_the_last() {
        let mut pace = Pace::new(8);
        let taken =
            ["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| flood(&mut pace, name, true));
        assert_eq!(taken, [1, 1, 1, 1, 1, 1, 1, 0]);
        assert_eq!(flood(&mut pace, "fresh", false), 1);
    }

    #[test]
    fn a_run_doubles_on_success_and_halves_on_failure() {
        use Ending::{Done, Failed, Quick};
        let mut pace = Pace::new(8);
        let sizes = [Quick, Quick, Quick, Done, Failed(8), Failed(3), Failed(1), Quick, Done].map(
            |ending| {
                pace.wake(backlog("a", false), Vec::new());
                let turn = pace.next().unwrap();
                let size = turn.size;
                pace.end(turn, ending);
                size
            },
        );
        assert_eq!(sizes, [1, 2, 4, 8, 8, 4, 1, 1, 2]);
    }
}
