//! `gpunap completions`.

use gpunap_protocol::Result;

use crate::output;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(gpunap completions bash)
  gpunap completions zsh > ~/.zfunc/_gpunap
  gpunap completions fish > ~/.config/fish/completions/gpunap.fish")]
pub struct Args {
    /// The shell
    shell: clap_complete::Shell,
}

pub fn run(args: Args, command: &clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(
        args.shell,
        &mut visible(command).version(env!("CARGO_PKG_VERSION")),
        "gpunap",
        &mut script,
    );
    output::line(String::from_utf8_lossy(&script).trim_end());
    Ok(())
}

/// The command without its hidden subcommands, which the generators would offer.
fn visible(command: &clap::Command) -> clap::Command {
    if !command.has_subcommands() {
        return command.clone();
    }
    // Clap wants names that last for ever, and the process is about to end.
    clap::Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default())
        .subcommands(command.get_subcommands().filter(|below| !below.is_hide_set()).map(visible))
}
