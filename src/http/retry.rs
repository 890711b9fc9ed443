//! When to try again, and when to give up.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    pub attempts_max: u32,
    pub base: Duration,
    pub max: Duration,
}

impl RetryPolicy {
    /// The wait after `attempts` failures, or `None` once they are used up.
    pub fn after_failure(&self, attempts: u32) -> Option<Duration> {
        (attempts < self.attempts_max).then(|| self.delay(attempts, fastrand::f64()))
    }

    /// Doubles from `base` up to `max`. `jitter`, from 0 to 1, takes off up to half.
    fn delay(&self, attempts: u32, jitter: f64) -> Duration {
        let doubled = self.base.saturating_mul(2u32.saturating_pow(attempts.saturating_sub(1)));
        doubled.min(self.max).mul_f64(1.0 - jitter / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_and_attempts_run_out() {
        let seconds = Duration::from_secs;
        let policy = RetryPolicy { attempts_max: 80, base: seconds(2), max: seconds(3600) };
        for (attempts, jitter, expected) in
            [(1, 0.0, 2), (1, 1.0, 1), (4, 0.0, 16), (79, 0.0, 3600)]
        {
            assert_eq!(policy.delay(attempts, jitter), seconds(expected));
        }
        assert!(policy.after_failure(79).is_some());
        assert_eq!(policy.after_failure(80), None);
    }
}
