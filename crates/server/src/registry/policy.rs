//! Which models to load and unload. It is pure: the caller gives the time, and carries out the verdicts.
//!
//! Models load in the order in which they were asked for. A busy one that has to make room takes no new requests, so
//! that it ends those it has and nobody starves.

use std::time::{Duration, Instant};

/// A model that is in use keeps its room for this many times as long as it took to load. So models that do not fit
/// together spend at most a quarter of the time loading.
const TURN_IN_LOADS: u32 = 3;
/// Within its turn, a model counts as in use for this share of its load time after its last request, since a client's
/// next one often follows at once.
const LINGERS_PER_LOAD: u32 = 4;
const LONGEST_LINGER: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Unloaded,
    Loading,
    Loaded { since: Instant, load_time: Duration },
    Unloading,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Occupant {
    pub bytes: usize,
    pub phase: Phase,
    /// Requests that hold the model.
    pub users: usize,
    /// When the first of the requests that wait for it came.
    pub wanted_since: Option<Instant>,
    /// When it last took a request, or became idle.
    pub last_used: Instant,
    pub idle_timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    /// If it is loaded, it takes requests.
    Stay,
    /// New requests wait, and it is unloaded when the others have ended.
    Close,
    Load,
    /// To make room.
    Evict,
    /// For being idle.
    Expire,
}

/// How soon a model could give up its room, soonest first. Each holds the time by which its like are ordered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Idle(Instant),
    Busy(Instant),
    InTurn { until: Instant },
    Loading,
}

impl Occupant {
    fn claim(&self, now: Instant) -> Option<Claim> {
        match self.phase {
            Phase::Loaded { since, load_time } => {
                let mut until = since + load_time * TURN_IN_LOADS;
                if self.users == 0 {
                    until = until.min(self.last_used + (load_time / LINGERS_PER_LOAD).min(LONGEST_LINGER));
                }
                Some(match self.users {
                    _ if now < until => Claim::InTurn { until },
                    0 => Claim::Idle(self.last_used),
                    _ => Claim::Busy(self.last_used),
                })
            }
            Phase::Loading => Some(Claim::Loading),
            Phase::Unloaded | Phase::Unloading => None,
        }
    }

    fn expiry(&self) -> Option<Instant> {
        let is_idle = matches!(self.phase, Phase::Loaded { .. }) && self.users == 0 && self.wanted_since.is_none();
        self.last_used.checked_add(self.idle_timeout.filter(|_| is_idle)?)
    }
}

/// A verdict for each model, and when to ask again if nothing happens sooner.
pub(super) fn decide(models: &[Occupant], room: usize, now: Instant) -> (Vec<Verdict>, Option<Instant>) {
    let mut verdicts = vec![Verdict::Stay; models.len()];
    let mut alarms = Vec::new();
    let mut claims = Vec::new();
    let mut queue = Vec::new();
    for (index, model) in models.iter().enumerate() {
        match (model.expiry(), model.claim(now)) {
            (Some(expiry), _) if expiry <= now => verdicts[index] = Verdict::Expire,
            (expiry, Some(claim)) => {
                alarms.extend(expiry);
                claims.push((claim, index));
            }
            (_, None) => queue.extend(model.wanted_since.map(|since| (since, index))),
        }
    }
    claims.sort_unstable();
    queue.sort_unstable();

    let held = models.iter().filter(|model| model.phase != Phase::Unloaded).map(|model| model.bytes);
    let mut free = room.saturating_sub(held.sum());
    // What is free once the unloads have ended, and has not been promised to a model earlier in the queue.
    let mut unpromised = room.saturating_sub(claims.iter().map(|&(_, index)| models[index].bytes).sum());
    for (_, index) in queue {
        let bytes = models[index].bytes;
        let Some(victims) = take_victims(&mut claims, models, bytes.saturating_sub(unpromised)) else { break };
        if victims.is_empty() && bytes <= free && models[index].phase == Phase::Unloaded {
            verdicts[index] = Verdict::Load;
            free -= bytes;
        }
        for (claim, victim) in victims {
            unpromised += models[victim].bytes;
            match claim {
                Claim::Idle(_) => verdicts[victim] = Verdict::Evict,
                Claim::Busy(_) => verdicts[victim] = Verdict::Close,
                Claim::InTurn { until } => alarms.push(until),
                Claim::Loading => {}
            }
        }
        unpromised -= bytes;
    }
    (verdicts, alarms.into_iter().min())
}

/// Takes the weakest claims that make up `shortfall`, sparing any that the rest make needless.
fn take_victims(
    claims: &mut Vec<(Claim, usize)>,
    models: &[Occupant],
    shortfall: usize,
) -> Option<Vec<(Claim, usize)>> {
    let bytes = |claims: &[(Claim, usize)]| claims.iter().map(|&(_, index)| models[index].bytes).sum::<usize>();
    let count = (0..=claims.len()).find(|&count| bytes(&claims[..count]) >= shortfall)?;
    let mut excess = bytes(&claims[..count]) - shortfall;
    let mut victims = Vec::new();
    for place in (0..count).rev() {
        match excess.checked_sub(models[claims[place].1].bytes) {
            Some(rest) => excess = rest,
            None => victims.push(claims.remove(place)),
        }
    }
    Some(victims)
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::{Verdict::*, *};

    fn at(second: u64) -> Instant {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START + Duration::from_secs(second)
    }

    /// Its load took four seconds, and ended at second 0.
    fn loaded(bytes: usize, users: usize, last_used: u64) -> Occupant {
        let phase = Phase::Loaded { since: at(0), load_time: Duration::from_secs(4) };
        Occupant { bytes, phase, users, wanted_since: None, last_used: at(last_used), idle_timeout: None }
    }

    fn wanted(bytes: usize, since: u64) -> Occupant {
        Occupant { phase: Phase::Unloaded, wanted_since: Some(at(since)), ..loaded(bytes, 0, 0) }
    }

    #[test]
    fn the_least_recently_used_that_is_idle_makes_room_and_no_more_than_is_needed() {
        let verdicts = |models: &[Occupant]| decide(models, 10, at(100)).0;
        assert_eq!(verdicts(&[loaded(5, 0, 20), wanted(5, 99)]), [Stay, Load]);
        assert_eq!(verdicts(&[loaded(5, 0, 30), loaded(5, 0, 20), wanted(5, 99)]), [Stay, Evict, Stay]);
        assert_eq!(verdicts(&[loaded(5, 0, 30), loaded(5, 1, 20), wanted(5, 99)]), [Evict, Stay, Stay]);
        assert_eq!(verdicts(&[loaded(1, 0, 20), loaded(9, 0, 30), wanted(9, 99)]), [Stay, Evict, Stay]);
        assert_eq!(verdicts(&[loaded(5, 1, 30), loaded(5, 1, 20), wanted(5, 99)]), [Stay, Close, Stay]);
    }

    #[test]
    fn a_later_model_goes_first_only_in_room_that_an_earlier_does_not_need() {
        let verdicts = |later| decide(&[loaded(6, 1, 20), wanted(8, 98), wanted(later, 99)], 10, at(100)).0;
        assert_eq!(verdicts(2), [Close, Stay, Load]);
        assert_eq!(verdicts(3), [Close, Stay, Stay]);
    }

    #[test]
    fn a_model_in_use_keeps_its_turn() {
        let outcome = |users, now| decide(&[loaded(10, users, 2), wanted(10, 1)], 10, at(now));
        assert_eq!(outcome(1, 2), (vec![Stay, Stay], Some(at(12))));
        assert_eq!(outcome(1, 12), (vec![Close, Stay], None));
        assert_eq!(outcome(0, 2), (vec![Stay, Stay], Some(at(3))));
        assert_eq!(outcome(0, 3), (vec![Evict, Stay], None));
    }

    #[test]
    fn only_an_idle_model_expires() {
        let idle_timeout = Some(Duration::from_secs(60));
        let outcome = |users, now| decide(&[Occupant { idle_timeout, ..loaded(1, users, 20) }], 1, at(now));
        assert_eq!(outcome(0, 79), (vec![Stay], Some(at(80))));
        assert_eq!(outcome(0, 80), (vec![Expire], None));
        assert_eq!(outcome(1, 99), (vec![Stay], None));
    }

    /// Every model is asked for without a pause. A load takes 4 seconds, and a request up to 5.
    #[test]
    fn under_constant_demand_the_room_holds_nobody_starves_and_loads_are_few() {
        const SECONDS: u64 = 600;
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut models: Vec<_> = (0..random.usize(2..6)).map(|_| wanted(random.usize(1..=10), 0)).collect();
            let mut ends = vec![Vec::new(); models.len()];
            let mut loads = vec![Vec::new(); models.len()];
            for second in 0..SECONDS {
                let now = at(second);
                let verdicts = decide(&models, 10, now).0;
                for (index, model) in models.iter_mut().enumerate() {
                    let since = *model.wanted_since.get_or_insert(now);
                    assert!(now - since < Duration::from_secs(120), "seed {seed} starves {model:?}");
                    match (verdicts[index], model.phase) {
                        (Load, _) => {
                            model.phase = Phase::Loading;
                            loads[index].push(second);
                        }
                        (Evict, _) => {
                            assert_eq!(model.users, 0);
                            model.phase = Phase::Unloading;
                        }
                        (_, Phase::Unloading) => model.phase = Phase::Unloaded,
                        (_, Phase::Loading) if loads[index].last() == Some(&(second.saturating_sub(4))) => {
                            model.phase = Phase::Loaded { since: now, load_time: Duration::from_secs(4) };
                        }
                        _ => {}
                    }
                    if verdicts[index] == Stay && matches!(model.phase, Phase::Loaded { .. }) {
                        ends[index].push(second + random.u64(1..=5));
                        model.wanted_since = None;
                        model.last_used = now;
                    }
                    ends[index].retain(|&end| end > second);
                    model.users = ends[index].len();
                }
                let held = models.iter().filter(|model| model.phase != Phase::Unloaded).map(|model| model.bytes);
                assert!(held.sum::<usize>() <= 10, "seed {seed}");
            }
            assert!(loads.iter().all(|loads| loads.len() as u64 <= SECONDS.div_ceil(16)), "seed {seed}");
        }
    }
}
