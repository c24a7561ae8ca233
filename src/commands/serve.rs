//! `gpunap serve`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use gpunap_control::{Kind, Result};
use gpunap_serve::config::{self, Config, KEY_VARIABLE, Model, PORT};

use crate::host::host;
use crate::libraries;

#[derive(clap::Args)]
#[command(after_help = "\
GPUNAP_API_KEY gives the key that requests have to show. Any address but loopback needs one.

Examples:
  gpunap serve models.toml
  gpunap serve --idle 30s -- vllm serve MODEL --host 127.0.0.1 --port '${PORT}'")]
pub struct Args {
    /// The models, in TOML
    #[arg(required_unless_present = "command", conflicts_with = "command")]
    file: Option<PathBuf>,
    /// Where to listen [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDRESS", value_parser = config::address)]
    listen: Option<SocketAddr>,
    /// Park a model after this long without a request, or never [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = config::time)]
    idle: Option<Duration>,
    /// The folder for each model's output [default: one below GPUNAP_HOME]
    #[arg(long, value_name = "DIR", value_parser = super::folder::parser())]
    logs: Option<PathBuf>,
    /// Use the simulated driver instead of a GPU
    #[arg(long)]
    sim: bool,
    /// The name of the command's job [default: server-PORT]
    #[arg(long, conflicts_with = "file", value_parser = super::name)]
    name: Option<String>,
    /// Where the command listens, if it has no ${PORT}
    #[arg(long, value_name = "N", conflicts_with = "file", value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The path that answers once the command is ready [default: /health]
    #[arg(long, value_name = "PATH", conflicts_with = "file", value_parser = config::url_path)]
    health: Option<String>,
    /// In place of a file: one server, which gets every request. ${PORT} stands for a free port
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let mut config = args.file.as_deref().map_or_else(|| one_server(&args), gpunap_serve::read)?;
    config.listen = args.listen.unwrap_or(config.listen);
    config.logs = args.logs.or(config.logs);
    config.models.iter_mut().for_each(|model| model.idle = args.idle.unwrap_or(model.idle));
    config.simulated = args.sim;
    if let Some(key) = std::env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty()) {
        let key = config::key(&key.to_string_lossy());
        config.api_key = Some(key.map_err(|reason| Kind::Failed.because(reason).during(KEY_VARIABLE))?);
    }
    args.sim.then(libraries::simulated_driver).transpose()?;
    gpunap_serve::serve(config, &host(), &libraries::home()?)
}

fn one_server(args: &Args) -> Result<Config> {
    let usual = Config::new(String::new(), Vec::new());
    let name = args.name.clone().unwrap_or_else(|| format!("server-{}", args.listen.unwrap_or(usual.listen).port()));
    let model =
        Model { port: args.port, health: args.health.clone(), ..Model::new(name.clone(), args.command.clone()) };
    if !model.has_port() {
        return Err(Kind::Failed.because(format_args!(
            "put '{PORT}' where the server takes its port, with the quotes, which keep it from the shell; or give --port"
        )));
    }
    Ok(Config { identity: name, takes_all: true, models: vec![model], ..usual })
}
