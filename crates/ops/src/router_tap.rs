//! Telling a flipped route from a wrong kernel, when two runs of a mixture of experts disagree.
//!
//! Routing is discontinuous: rounding can tip a near-tie, send a token to another expert, and change its output a great
//! deal. So one run records its router logits, and the other routes with those in place of its own, wherever the two
//! differ by no more than rounding. Any disagreement that remains has another cause.

use std::sync::{Arc, Mutex, MutexGuard};

use crate::Routing;

/// The most that rounding explains, as the distance between two rows of logits over the length of one.
const MAX_DISTANCE: f32 = 0.1;
/// With the same experts, a weight that moves by this share of the largest has crossed a threshold, as in Phi's router.
const WEIGHT_JUMP: f32 = 0.25;

/// Clones share one record, which can pass between threads. See [`crate::Ops::tap_routers`].
#[derive(Clone, Default)]
pub struct RouterTap(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    /// For each layer with experts, the logits of every token.
    layers: Vec<Vec<Vec<f32>>>,
    next_layer: usize,
    is_pinning: bool,
    flips: usize,
}

impl RouterTap {
    /// Ends the recording. Later runs route with the recorded logits.
    pub fn pin(&self) {
        self.lock().is_pinning = true;
    }

    /// How many times a token would have been routed differently, had it not been pinned.
    pub fn flips(&self) -> usize {
        self.lock().flips
    }

    pub(crate) fn start_step(&self) {
        self.lock().next_layer = 0;
    }

    /// Records the next layer's logits or, once pinned, returns those to use instead.
    ///
    /// Rows are matched by value, since batching, chunking and the prefix cache all change where a token lies.
    pub(crate) fn visit(&self, logits: &[f32], experts: usize) -> Option<Vec<f32>> {
        let record = &mut *self.lock();
        if record.layers.len() == record.next_layer {
            record.layers.push(Vec::new());
        }
        let recorded = &mut record.layers[record.next_layer];
        record.next_layer += 1;
        if !record.is_pinning {
            recorded.extend(logits.chunks(experts).map(<[f32]>::to_vec));
            return None;
        }
        Some(logits.chunks(experts).flat_map(|row| nearest(recorded, row).unwrap_or(row)).copied().collect())
    }

    pub(crate) fn count_flips(&self, own: &Routing, pinned: &Routing) {
        let differs = |(own, pinned): &(Route, Route)| {
            let limit = WEIGHT_JUMP * pinned.iter().map(|&(_, weight)| weight).fold(0.0, f32::max);
            own.iter().zip(pinned).any(|(own, pinned)| own.0 != pinned.0 || (own.1 - pinned.1).abs() > limit)
        };
        self.lock().flips += routes(own).into_iter().zip(routes(pinned)).filter(differs).count();
    }

    fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

fn nearest<'a>(recorded: &'a [Vec<f32>], row: &[f32]) -> Option<&'a [f32]> {
    let squared_distance = |other: &[f32]| row.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
    let limit = MAX_DISTANCE.powi(2) * row.iter().map(|logit| logit * logit).sum::<f32>();
    let close = recorded.iter().map(|other| (squared_distance(other), other)).filter(|it| it.0 <= limit);
    close.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, other)| &other[..])
}

/// A token's experts with their weights, in order of expert.
type Route = Vec<(u32, f32)>;

fn routes(routing: &Routing) -> Vec<Route> {
    let pairs: Vec<(u32, f32)> = routing.experts.to_vec().into_iter().zip(routing.weights.to_vec()).collect();
    let mut routes: Vec<_> = pairs.chunks(routing.experts.dim(1)).map(<[_]>::to_vec).collect();
    routes.iter_mut().for_each(|route| route.sort_by_key(|&(expert, _)| expert));
    routes
}
