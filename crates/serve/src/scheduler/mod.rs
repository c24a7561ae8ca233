//! Decides which model moves next.
//!
//! Models that could meet on a GPU have one scheduler, which takes one step at a time: a server that starts sizes
//! itself by the free memory, and two wakes would count on the same room. The oldest request decides who is next.

mod room;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::backend::Depth;
use crate::board::{Board, Slot, State};
use crate::config::{Model, NEVER};

/// A start that no request waits for lets those go first that come within this time.
const COURTESY: Duration = Duration::from_secs(30);

/// The sets of models that share a scheduler, with the pinned ones first.
fn groups(models: &[Model]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (index, model) in models.iter().enumerate() {
        let met = groups.extract_if(.., |group| group.iter().any(|&other| model.may_meet(&models[other])));
        let mut joined: Vec<usize> = met.flatten().chain([index]).collect();
        joined.sort_by_key(|&it| (!models[it].pinned, it));
        groups.push(joined);
    }
    groups
}

pub fn spawn(board: &Arc<Board>, tasks: &mut JoinSet<()>) {
    for group in groups(&board.config.models) {
        tasks.spawn(run(board.clone(), group));
    }
}

enum Next {
    Bring(usize),
    Sink(usize, Depth),
    WaitUntil(Instant),
}

async fn run(board: Arc<Board>, group: Vec<usize>) {
    for &model in &group {
        steps::adopt(&board, model).await;
    }
    loop {
        let changed = board.changed.notified();
        match board.with(|slots| next(slots, &board.config.models, &group)) {
            Next::Bring(model) => room::bring(&board, &group, model).await,
            // Writing takes long, and holds nobody else up.
            Next::Sink(model, Depth::OnDisk) => {
                let board = board.clone();
                tokio::spawn(async move { steps::park(&board, model, Depth::OnDisk).await });
            }
            Next::Sink(model, depth) => _ = steps::park(&board, model, depth).await,
            Next::WaitUntil(then) => _ = timeout_at(then, changed).await,
        }
    }
}

/// A model that is to sink is marked here, under the lock.
fn next(slots: &mut [Slot], models: &[Model], group: &[usize]) -> Next {
    let now = Instant::now();
    let calls = || group.iter().filter_map(|&it| Some((it, call(&slots[it], &models[it])?)));
    if let Some((model, _)) = calls().filter(|(_, call)| call.due <= now).min_by_key(|(_, call)| call.rank) {
        return Next::Bring(model);
    }
    let step = group.iter().filter_map(|&it| Some((next_step_down(&slots[it], &models[it])?, it))).min();
    let soonest = calls().map(|(_, call)| call.due).chain(step.map(|((due, _), _)| due)).min();
    match step {
        Some(((due, depth), model)) if due <= now => {
            slots[model].set(State::Parking);
            Next::Sink(model, depth)
        }
        _ => Next::WaitUntil(soonest.unwrap_or(now + NEVER)),
    }
}

/// A reason to wake or start a model.
struct Call {
    due: Instant,
    /// The earliest goes first.
    rank: Instant,
}

fn call(slot: &Slot, model: &Model) -> Option<Call> {
    match (slot.state, slot.waited_for(), slot.start_at) {
        (State::Parked(_), Some(since), _) => Some(Call { due: since, rank: since }),
        (State::Stopped, Some(since), due) => Some(Call { due: due.unwrap_or(since), rank: since }),
        (State::Stopped, None, Some(due)) => Some(Call { due, rank: if model.pinned { due } else { due + COURTESY } }),
        _ => None,
    }
}

fn next_step_down(slot: &Slot, model: &Model) -> Option<(Instant, Depth)> {
    if model.pinned || slot.in_flight > 0 || slot.waited_for().is_some() || slot.seen.gpus.is_empty() {
        return None;
    }
    let (due, depth) = match (slot.state, slot.tried) {
        (State::Awake, _) => (slot.last_used + model.idle, Depth::ContextKept),
        (State::Parked(_), Some(Depth::ContextKept)) => (slot.since + model.off_gpu_after, Depth::OffGpu),
        (State::Parked(_), Some(Depth::OffGpu)) => (slot.since + model.disk_after, Depth::OnDisk),
        _ => return None,
    };
    Some((due.max(slot.rests_until), depth))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_that_could_meet_share_a_scheduler() {
        let of = |lists: &[&[&str]]| {
            let model = |gpus: &&[&str]| Model {
                gpus: gpus.iter().map(|gpu| gpu.to_string()).collect(),
                ..Model::new("m".into(), Vec::new())
            };
            groups(&lists.iter().map(model).collect::<Vec<_>>())
        };
        assert_eq!(of(&[&["0"], &["1"], &["2"], &["0", "1"]]), [vec![2], vec![0, 1, 3]]);
        assert_eq!(of(&[&["0"], &["1"], &[]]), [[0, 1, 2]]);
        assert_eq!(of(&[&["GPU-a"], &["GPU-b"]]), [[0], [1]]);
        assert_eq!(of(&[&["GPU-a"], &["0"]]), [[0, 1]]);
    }
}
