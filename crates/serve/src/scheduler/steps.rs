//! The scheduler's steps. Each leaves its models in the state that their jobs are really in.

use std::time::Duration;

use gpunap_control::{Kind, Result};
use tokio::time::{Instant, sleep};

use crate::backend::{Depth, Seen};
use crate::board::{Board, State, Target};
use crate::probe::{self, Health};
use crate::{metrics, watch};

/// How long a model that could not be parked is left alone, unless another needs its room.
const REST: Duration = Duration::from_secs(60);
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// Takes over a job that an earlier `serve` has left.
pub async fn adopt(board: &Board, model: usize) {
    let Ok(Some(found)) = board.call(move |backend| Ok(backend.find(model))).await else { return };
    board.note(model, "found its job again");
    board.change(model, |slot| slot.set(State::Starting));
    if let Err(cause) = await_ready(board, model, found.port, found.was_ready).await {
        watch::bury(board, model, &cause).await;
    }
}

pub async fn start(board: &Board, model: usize) -> Result<()> {
    board.note(model, "starting");
    board.metrics.starts.get_or_create(&metrics::of(board.name(model))).inc();
    board.change(model, |slot| slot.set(State::Starting));
    let since = Instant::now();
    let outcome = match board.call(move |backend| backend.start(model)).await {
        Ok(port) => await_ready(board, model, port, false).await,
        Err(failure) => Err(failure),
    };
    if outcome.is_ok() {
        board.note(model, format_args!("ready after {:.1} s", since.elapsed().as_secs_f64()));
    } else {
        watch::stop(board, model, false).await;
        board.change(model, |slot| slot.set(State::Stopped));
    }
    outcome
}

async fn await_ready(board: &Board, model: usize, port: u16, was_ready: bool) -> Result<()> {
    let (entry, since) = (&board.config.models[model], Instant::now());
    let seen = loop {
        board.call(move |backend| backend.ended(model).map_or(Ok(()), Err)).await?;
        // A parked server's health path may need the GPU.
        if was_ready || probe::health(entry, port).await == Health::Well {
            match board.call(move |backend| backend.look(model)).await {
                Ok(seen) => break seen,
                Err(lost) if lost.kind == Kind::Damaged => return Err(lost),
                Err(_) => {}
            }
        }
        if since.elapsed() > entry.start_timeout {
            let (path, limit) = (entry.health_path(), entry.start_timeout);
            return Err(Kind::Timeout.because(format_args!("127.0.0.1:{port}{path} was not ready within {limit:?}")));
        }
        sleep((since.elapsed() / 20).clamp(LOOK_AGAIN / 5, LOOK_AGAIN * 5)).await;
    };
    let listed = probe::models(port).await;
    let knows_its_name = board.config.takes_all || listed.iter().any(|it| it["id"] == entry.name);
    let alias = listed.first().filter(|_| !knows_its_name).and_then(|it| it["id"].as_str()).map(Into::into);
    let noted = board.call(move |backend| {
        backend.ready(model);
        Ok(())
    });
    noted.await?;
    board.change(model, |slot| {
        (slot.target, slot.listed, slot.started) = (Target { port, alias }, listed, Instant::now());
        (slot.start_at, slot.failed) = (None, None);
        slot.believe(seen);
    });
    Ok(())
}

/// Finds out where a job is after a step has failed. It is taken to be in `otherwise` if it does not say.
///
/// Returns `None` if it has crashed, and otherwise the state, which the slot does not have yet.
async fn whereabouts(board: &Board, model: usize, otherwise: State) -> Option<State> {
    match board.call(move |it| it.ended(model).map_or_else(|| Ok(it.look(model)), Err)).await {
        Ok(Ok(Seen { parked: None, .. })) => Some(State::Awake),
        Ok(Ok(_)) if otherwise == State::Parked(Depth::OnDisk) => Some(otherwise),
        Ok(Ok(Seen { parked: Some(depth), .. })) => Some(State::Parked(depth)),
        Ok(Err(failure)) if failure.kind != Kind::Damaged => Some(otherwise),
        Ok(Err(cause)) | Err(cause) => {
            watch::bury(board, model, &cause).await;
            None
        }
    }
}

fn parked(board: &Board, model: usize, depth: Depth, bytes: u64) {
    let (name, state) = (board.name(model), State::Parked(depth));
    tracing::info!(model = name, state = state.name(), bytes, "parked");
    board.metrics.parks.get_or_create(&metrics::with(name, "to", state.name())).inc();
    board.metrics.moved_bytes.get_or_create(&metrics::with(name, "direction", "out")).inc_by(bytes);
    board.change(model, |slot| slot.set(state));
}

fn woken(board: &Board, model: usize, from: State, since: Instant, bytes: u64) {
    let (name, seconds) = (board.name(model), since.elapsed().as_secs_f64());
    tracing::info!(model = name, from = from.name(), seconds, bytes, "woken");
    board.metrics.wakes.get_or_create(&metrics::with(name, "from", from.name())).inc();
    board.metrics.wake_seconds.get_or_create(&metrics::of(name)).observe(seconds);
    board.metrics.moved_bytes.get_or_create(&metrics::with(name, "direction", "in")).inc_by(bytes);
    board.change(model, |slot| slot.set(State::Awake));
}

/// Takes a model that is marked as parking down to `depth`. Returns whether that has worked.
pub async fn park(board: &Board, model: usize, depth: Depth) -> bool {
    let before = board.with(|slots| slots[model].tried).map_or(State::Awake, State::Parked);
    let outcome = board.call(move |backend| match backend.park(model, depth) {
        Err(failure) if failure.kind == Kind::NoHostMemory && depth < Depth::OnDisk => {
            backend.park(model, Depth::OnDisk)
        }
        outcome => outcome,
    });
    let failure = match outcome.await {
        Ok((reached, bytes)) => {
            parked(board, model, reached, bytes);
            return true;
        }
        Err(failure) => failure,
    };
    let Some(state) = whereabouts(board, model, before).await else { return true };
    // A step that the job can never take is passed over, and the others are tried again.
    let is_final = state != State::Awake && matches!(failure.kind, Kind::WrongState | Kind::Unsupported);
    board.note(model, format_args!("cannot park it as {}: {failure}", State::Parked(depth).name()));
    board.change(model, |slot| {
        slot.set(state);
        if is_final {
            slot.tried = slot.tried.max(Some(depth));
        } else {
            slot.rests_until = Instant::now() + REST;
        }
    });
    false
}

/// Marks a parked model as waking, and returns its state before.
fn begin_waking(board: &Board, model: usize) -> Option<State> {
    board.change(model, |slot| {
        let from = Some(slot.state).filter(|state| matches!(state, State::Parked(_)))?;
        slot.set(State::Waking);
        Some(from)
    })
}

/// It is no failure if the model has crashed or another command is at work on it, since its requests then wait on.
pub async fn wake(board: &Board, model: usize) -> Result<()> {
    let (Some(from), since) = (begin_waking(board, model), Instant::now()) else { return Ok(()) };
    let failure = match board.call(move |backend| backend.wake(model)).await {
        Ok(bytes) => {
            woken(board, model, from, since, bytes);
            return Ok(());
        }
        Err(failure) => failure,
    };
    if failure.kind == Kind::Damaged {
        watch::bury(board, model, &failure).await;
        return Ok(());
    }
    // A job that is being killed fails its step a moment before it is gone.
    if failure.kind != Kind::NoGpuMemory {
        sleep(LOOK_AGAIN).await;
    }
    let Some(state) = whereabouts(board, model, from).await else { return Ok(()) };
    board.change(model, |slot| slot.set(state));
    if state == State::Awake || failure.kind == Kind::Busy { Ok(()) } else { Err(failure) }
}

/// Parks `leaving`, which is marked as parking, while `model` wakes. Returns whether `model` is seen to.
pub async fn switch(board: &Board, leaving: usize, model: usize) -> bool {
    let (Some(from), since) = (begin_waking(board, model), Instant::now()) else {
        board.change(leaving, |slot| slot.set(State::Awake));
        return true;
    };
    match board.call(move |backend| backend.switch(leaving, model)).await {
        Ok((out, incoming)) => {
            parked(board, leaving, Depth::ContextKept, out);
            woken(board, model, from, since, incoming);
            return true;
        }
        Err(failure) => tracing::info!(out = board.name(leaving), model = board.name(model), %failure, "no switch"),
    }
    if let Some(state) = whereabouts(board, model, from).await {
        board.change(model, |slot| slot.set(state));
    }
    if let Some(state) = whereabouts(board, leaving, State::Awake).await {
        board.change(leaving, |slot| {
            slot.set(state);
            // It still has to leave, so its own requests go on waiting.
            slot.is_closed = true;
        });
    }
    false
}
