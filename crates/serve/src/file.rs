//! The file of models. Every mistake in it is named with its line.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use gpunap_control::{Kind, names};
use gpunap_protocol::{Bytes, units};
use gpunap_s3::Location;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::config::{self, Config, Model, PORT, may_exist};

const LARGEST: u64 = 1 << 20;
const TOP_KEYS: &str = "listen, api_key, logs, disk, max_body, max_waiting, max_wait, turn, drain, idle, \
    off_gpu_after, disk_after, start_timeout and [models.NAME]";
const MODEL_KEYS: &str = "command, snapshot, port, gpus, env, health, prefix, pinned, idle, off_gpu_after, \
    disk_after and start_timeout";
/// The first parts of the paths that `serve` answers or routes by itself.
const OWN_PATHS: [&str; 4] = ["", "v1", "health", "metrics"];

/// Where in the text, and what is wrong.
type Mistake = (Range<usize>, String);

/// Reads the file.
pub fn read(path: &Path) -> gpunap_control::Result<Config> {
    let failed = |cause: &dyn std::fmt::Display| Kind::Failed.because(format_args!("{}: {cause}", path.display()));
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes))
        .map_err(|it| failed(&it))?;
    if bytes.len() as u64 > LARGEST {
        return Err(failed(&format_args!("a file of models has at most {}", Bytes(LARGEST))));
    }
    let folder = std::path::absolute(path)?.parent().map_or(Ok("/".into()), Path::canonicalize)?;
    let identity = folder.join(path.file_name().unwrap_or_default()).display().to_string();
    parse(&bytes, identity, &folder).map_err(|(line, cause)| failed(&format_args!("line {line}: {cause}")))
}

pub(crate) fn parse(bytes: &[u8], identity: String, folder: &Path) -> Result<Config, (usize, String)> {
    let line = |at: usize| 1 + bytes.iter().take(at).filter(|&&byte| byte == b'\n').count();
    let text = str::from_utf8(bytes).map_err(|it| (line(it.valid_up_to()), "save the file as UTF-8".to_owned()))?;
    let table = DeTable::parse(text).map_err(|error| {
        let line = line(error.span().map_or(0, |at| at.start));
        // This shows what an editor does not, such as a space that does not break.
        let shown = text.lines().nth(line - 1).filter(|it| !it.contains("api_key")).map(|it| format!("{it:?}"));
        (line, format!("{}{}", error.message(), shown.map(|it| format!(", in {it:.100}")).unwrap_or_default()))
    })?;
    let config = Config { folder: folder.into(), ..Config::new(identity, Vec::new()) };
    top(table.get_ref(), config).map_err(|(at, cause)| (line(at.start), cause))
}

/// A key and its value.
struct Entry<'a> {
    key: &'a str,
    at: Range<usize>,
    value: &'a DeValue<'a>,
}

/// In the order of the file.
fn entries<'a>(table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let entry = |(key, value): (&'a Spanned<std::borrow::Cow<'a, str>>, &'a Spanned<DeValue<'a>>)| Entry {
        key: key.get_ref(),
        at: key.span(),
        value: value.get_ref(),
    };
    let mut all: Vec<_> = table.iter().map(entry).collect();
    all.sort_by_key(|entry| entry.at.start);
    all
}

/// A string, or a whole number as one.
fn word(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()),
        _ => None,
    }
}

impl<'a> Entry<'a> {
    fn wrong(&self, cause: impl std::fmt::Display) -> Mistake {
        (self.at.clone(), format!("{}: {cause}", self.key))
    }

    fn word_of(&self, value: &DeValue) -> Result<String, Mistake> {
        let word = word(value).ok_or_else(|| self.wrong(format_args!("expected a string, found {}", value.type_str())));
        word.and_then(|word| if word.contains('\0') { Err(self.wrong("it has a NUL character")) } else { Ok(word) })
    }

    fn read<T>(&self, reader: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Mistake> {
        reader(&self.word_of(self.value)?).map_err(|cause| self.wrong(cause))
    }

    /// An array of words, or one string that `split` takes apart.
    fn words(&self, split: impl FnOnce(&str) -> Result<Vec<String>, String>) -> Result<Vec<String>, Mistake> {
        let words = match self.value {
            DeValue::Array(all) => all.iter().map(|it| self.word_of(it.get_ref())).collect::<Result<Vec<_>, _>>()?,
            _ => self.read(split)?,
        };
        if words.is_empty() { Err(self.wrong("it is empty")) } else { Ok(words) }
    }

    fn table(&self, example: &str) -> Result<Vec<Entry<'a>>, Mistake> {
        self.value.as_table().map(entries).ok_or_else(|| self.wrong(format_args!("write it like {example}")))
    }

    fn path(&self, folder: &Path) -> Result<PathBuf, Mistake> {
        self.read(|text| match text {
            "" => Err("it is empty".into()),
            _ if text.contains("://") => {
                Err("that is a URL, and this must be a mounted folder or, for a store, s3://BUCKET/PREFIX".into())
            }
            _ => Ok(folder.join(at_home(text))),
        })
    }

    fn store(&self, folder: &Path) -> Result<PathBuf, Mistake> {
        let url = |text: &str| Location::is_meant(text.as_ref()).then(|| Location::parse(text.as_ref())).transpose();
        self.read(url)?.map_or_else(|| self.path(folder), |url| Ok(url.to_string().into()))
    }

    fn number<T: std::str::FromStr + Default + PartialOrd>(&self, what: &str) -> Result<T, Mistake> {
        let above_zero = |text: &str| text.trim().parse().ok().filter(|number| *number > T::default());
        self.read(|text| above_zero(text).ok_or_else(|| format!("'{text}' is not {what}")))
    }

    /// A limit that nothing could keep if it were zero.
    fn limit<T: Default + PartialEq>(&self, reader: fn(&str) -> Result<T, String>) -> Result<T, Mistake> {
        Some(self.read(reader)?).filter(|it| *it != T::default()).ok_or_else(|| self.wrong("it has to be above zero"))
    }
}

fn at_home(text: &str) -> String {
    let below = text.strip_prefix("~/").zip(std::env::home_dir());
    below.map_or_else(|| text.into(), |(rest, home)| home.join(rest).display().to_string())
}

fn top(table: &DeTable, mut config: Config) -> Result<Config, Mistake> {
    let (mut usual, mut listed) = (Model::new(String::new(), Vec::new()), Vec::new());
    for entry in entries(table) {
        match entry.key {
            "listen" => config.listen = entry.read(config::address)?,
            "api_key" => config.api_key = Some(entry.read(config::key)?),
            "logs" => config.logs = Some(entry.path(&config.folder)?),
            "disk" => config.disk = Some(entry.path(&config.folder)?),
            "max_body" => config.max_body = entry.limit(units::size)?,
            "max_waiting" => config.max_waiting = entry.number("a number above zero")?,
            "max_wait" => config.max_wait = entry.limit(config::time)?,
            "turn" => config.turn = entry.read(units::duration)?,
            "drain" => config.drain = entry.read(config::time)?,
            "models" => listed = entry.table("[models.NAME]")?,
            _ => time(&entry, &mut usual, TOP_KEYS)?,
        }
    }
    for entry in listed {
        let model = model(&entry, &usual, &config)?;
        config.models.push(model);
    }
    if config.models.is_empty() {
        return Err((0..0, "there is no model; add [models.NAME] with its command".into()));
    }
    Ok(config)
}

/// Reads a key that a model may have, or the top of the file for all models.
fn time(entry: &Entry, model: &mut Model, known: &str) -> Result<(), Mistake> {
    match entry.key {
        "idle" => model.idle = entry.read(config::time)?,
        "off_gpu_after" => model.off_gpu_after = entry.read(config::time)?,
        "disk_after" => model.disk_after = entry.read(config::time)?,
        "start_timeout" => model.start_timeout = entry.limit(config::time)?,
        _ if known == MODEL_KEYS && entry.value.is_table() => {
            return Err(entry.wrong("no such key; a name with a dot needs quotes, as in [models.\"llama-3.1\"]"));
        }
        _ => return Err(entry.wrong(format_args!("no such key; here there are {known}"))),
    }
    Ok(())
}

fn model(named: &Entry, usual: &Model, config: &Config) -> Result<Model, Mistake> {
    names::check(named.key).map_err(|cause| named.wrong(cause))?;
    let mut model = Model { name: named.key.into(), ..usual.clone() };
    let own = named.table("[models.NAME], with its keys below")?;
    for entry in &own {
        let shared = |other: &Model| entry.wrong(format_args!("{} has the same", other.name));
        match entry.key {
            "command" => model.command = command(entry)?,
            "snapshot" => model.snapshot = Some(entry.store(&config.folder)?),
            "port" => {
                model.port = Some(entry.number("a port from 1 to 65535")?);
                config.models.iter().find(|it| it.port == model.port).map_or(Ok(()), |it| Err(shared(it)))?;
            }
            "gpus" => model.gpus = gpus(entry)?,
            "env" => model.env = variables(entry)?,
            "health" => model.health = Some(entry.read(config::url_path)?),
            "prefix" => {
                model.prefix = Some(entry.read(prefix)?);
                config.models.iter().find(|it| it.prefix == model.prefix).map_or(Ok(()), |it| Err(shared(it)))?;
            }
            "pinned" => model.pinned = entry.value.as_bool().ok_or_else(|| entry.wrong("write true or false"))?,
            _ => time(entry, &mut model, MODEL_KEYS)?,
        }
    }
    let at = |key| own.iter().find(|entry| entry.key == key).unwrap_or(named);
    match &model.snapshot {
        None if model.command.is_empty() => Err(named.wrong("it needs a command or a snapshot")),
        None if !model.has_port() => {
            Err(at("command").wrong(format_args!("put {PORT} where the server takes its port, or add port = N")))
        }
        Some(_) if model.port.is_none() => Err(at("snapshot").wrong("add port = N, the port that the server had")),
        Some(store) if model.command.is_empty() && !may_exist(store) => {
            Err(at("snapshot").wrong(format_args!("there is no folder {}", store.display())))
        }
        _ => Ok(model),
    }
}

/// No shell reads a command, so what only a shell would understand is refused.
fn command(entry: &Entry) -> Result<Vec<String>, Mistake> {
    const ADVICE: &str = "no shell reads the command; for one, write [\"sh\", \"-c\", \"...\"]";
    let words = entry.words(|text| {
        let words = shlex::split(&text.replace("\r\n", "\n")).ok_or("a quote is not closed")?;
        let is_operator =
            |word: &&String| ["|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"].contains(&&***word);
        match words.iter().find(is_operator) {
            Some(operator) => Err(format!("{operator} would be an argument, since {ADVICE}")),
            None => Ok(words.iter().map(|word| at_home(word)).collect()),
        }
    })?;
    if words[0].contains('=') && !words[0].starts_with(['/', '.']) {
        return Err(entry.wrong("give variables as env = { NAME = \"value\" }"));
    }
    let has_variable = |word: &&String| {
        let rest = word.replace(PORT, "");
        rest.contains("${") || rest.strip_prefix('$').is_some_and(|name| name.starts_with(char::is_uppercase))
    };
    let has_shell = words.iter().any(|word| matches!(word.rsplit('/').next(), Some("sh" | "bash" | "dash" | "zsh")));
    match words.iter().find(has_variable).filter(|_| !has_shell) {
        Some(word) => Err(entry.wrong(format_args!("only {PORT} is replaced, and not {word}, since {ADVICE}"))),
        None => Ok(words),
    }
}

fn gpus(entry: &Entry) -> Result<Vec<String>, Mistake> {
    let one = |gpu: String| match gpu.trim().parse::<u32>() {
        Ok(number) => Ok(number.to_string()),
        Err(_) if gpu.trim().starts_with("GPU-") || gpu.trim().starts_with("MIG-") => Ok(gpu.trim().into()),
        Err(_) => Err(entry.wrong(format_args!("'{gpu}' is no GPU's number or UUID; write it like [0, 1]"))),
    };
    entry.words(|text| Ok(text.split(',').map(String::from).collect()))?.into_iter().map(one).collect()
}

fn variables(entry: &Entry) -> Result<BTreeMap<String, String>, Mistake> {
    let one = |variable: Entry| match variable.key {
        "CUDA_VISIBLE_DEVICES" => Err(variable.wrong("give the GPUs as gpus = [0, 1]")),
        name if name.is_empty() || name.contains(['=', '\0']) => Err(variable.wrong("that is no variable's name")),
        name => Ok((name.into(), variable.word_of(variable.value)?)),
    };
    entry.table("{ NAME = \"value\" }")?.into_iter().map(one).collect()
}

fn prefix(text: &str) -> Result<String, String> {
    let path = config::url_path(text)?;
    if path.contains('?') || OWN_PATHS.contains(&path.split('/').nth(1).unwrap_or_default()) {
        return Err(format!("serve needs '{text}' itself; write it like /name"));
    }
    Ok(path.trim_end_matches('/').into())
}
