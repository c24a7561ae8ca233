//! Accepts connections, and ends everything in order.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch::{Receiver, channel};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::board::Board;
use crate::proxy::Proxy;
use crate::refusal::Refusal;
use crate::{scheduler, watch};

const MAX_CONNECTIONS: u64 = 4096;
/// How many more are told that there are too many. Further ones wait to be accepted.
const OVERFLOW: usize = 64;
/// How long a connection may go without a request.
const QUIET: Duration = Duration::from_secs(75);
/// How long a client may leave an answer unread, or be out of reach, since its model cannot be parked meanwhile.
const STALLED: Duration = Duration::from_secs(60);

pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(MAX_CONNECTIONS as u32)
}

/// Serves until it is `told` to end. Being told again cuts the wait for requests short.
pub async fn run(listener: TcpListener, board: Arc<Board>, mut told: UnboundedReceiver<()>) {
    let (models, mut tasks, mut connections) = (0..board.config.models.len(), JoinSet::new(), JoinSet::new());
    scheduler::spawn(&board, &mut tasks);
    models.clone().for_each(|model| _ = tasks.spawn(watch::watch(board.clone(), model)));
    // Each takes two descriptors, and moving a job takes some.
    let most = getrlimit(Resource::Nofile).current.map_or(MAX_CONNECTIONS, |all| MAX_CONNECTIONS.min(all / 3)) as usize;
    let (proxy, (ending, is_ending)) = (Arc::new(Proxy::new(board.clone())), channel(false));
    loop {
        tokio::select! {
            _ = told.recv() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < most + OVERFLOW => match accepted {
                Ok((stream, _)) => {
                    let proxy = (connections.len() < most).then(|| proxy.clone());
                    connections.spawn(converse(stream, proxy, is_ending.clone()));
                }
                Err(_) => sleep(Duration::from_millis(20)).await,
            },
        }
    }
    drop(listener);
    board.backend.note(&"ending, once the requests in flight are answered");
    ending.send_replace(true);
    board.with(|slots| slots.iter_mut().for_each(|slot| slot.start_at = None));
    let drained = async {
        while connections.join_next().await.is_some() {}
        // A WebSocket outlives its connection's task.
        while board.with(|slots| slots.iter().any(|slot| slot.in_flight > 0)) {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! { _ = told.recv() => {}, _ = timeout(board.config.drain, drained) => {} }
    tasks.shutdown().await;
    let refusal = Refusal::unavailable("shutting_down", "gpunap serve is ending");
    for model in models {
        board.change(model, |slot| slot.refuse_all(&refusal));
        let board = board.clone();
        tasks.spawn(async move { watch::stop(&board, model, true).await });
    }
    tasks.join_all().await;
    // Those that were cut off get their errors.
    let _ = timeout(Duration::from_secs(1), connections.join_all()).await;
}

/// Without a proxy, the client is told that there are too many.
async fn converse(stream: TcpStream, proxy: Option<Arc<Proxy>>, mut is_ending: Receiver<bool>) {
    let _ = stream.set_nodelay(true);
    let _ = sockopt::set_tcp_user_timeout(&stream, STALLED.as_millis() as u32);
    let _ = sockopt::set_socket_keepalive(&stream, true).and(sockopt::set_tcp_keepidle(&stream, STALLED / 2));
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(match &proxy {
            Some(proxy) => proxy.answer(request).await,
            None => Refusal::unavailable("too_many_connections", "gpunap serve has too many connections").answer(),
        })
    });
    let mut builder = http1::Builder::new();
    let quiet = if proxy.is_some() { QUIET } else { Duration::from_secs(1) };
    builder.timer(TokioTimer::new()).header_read_timeout(quiet).keep_alive(proxy.is_some()).max_buf_size(128 << 10);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    tokio::select! {
        _ = &mut connection => return,
        _ = is_ending.wait_for(|is_ending| *is_ending) => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
