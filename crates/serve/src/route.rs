//! Which model a request is for.

use std::ops::Range;

use hyper::body::Bytes;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::config::Model;

/// The model with the longest prefix that a path is below, and the rest of the path.
pub fn by_prefix<'a>(models: &[Model], path: &'a str) -> Option<(usize, &'a str)> {
    let below = |(index, model): (usize, &Model)| {
        let rest = path.strip_prefix(model.prefix.as_deref()?)?;
        (rest.is_empty() || rest.starts_with('/')).then_some((index, rest))
    };
    let (model, rest) = models.iter().enumerate().filter_map(below).min_by_key(|(_, rest)| rest.len())?;
    Some((model, if rest.is_empty() { "/" } else { rest }))
}

/// The field `model` of a body.
#[derive(Debug, PartialEq)]
pub struct Named {
    pub name: String,
    at: Range<usize>,
    is_json: bool,
}

impl Named {
    /// In a JSON object or a form. Clients such as `curl -d` give JSON another type, so only a form's is trusted.
    pub fn find(content_type: &str, body: &[u8]) -> Option<Self> {
        let is_form = content_type.get(..10).is_some_and(|it| it.eq_ignore_ascii_case("multipart/"));
        if is_form { in_form(content_type, body) } else { in_json(body) }
    }

    /// The body with another name there, and every other byte as it was.
    pub fn replace(&self, body: &[u8], name: &str) -> Bytes {
        let name = if self.is_json { serde_json::json!(name).to_string() } else { name.into() };
        [&body[..self.at.start], name.as_bytes(), &body[self.at.end..]].concat().into()
    }
}

/// Steps through the outer object, since a parse of the whole would not tell where the value is.
fn in_json(body: &[u8]) -> Option<Named> {
    fn value_after<T: DeserializeOwned>(sign: u8, body: &[u8], at: &mut usize) -> Option<(T, usize)> {
        let rest = body[*at..].trim_ascii_start().strip_prefix(&[sign])?;
        let (start, mut values) = (body.len() - rest.len(), serde_json::Deserializer::from_slice(rest).into_iter());
        let value = values.next()?.ok()?;
        *at = start + values.byte_offset();
        Some((value, start))
    }
    let (mut at, mut sign) = (0, b'{');
    while value_after::<String>(sign, body, &mut at)?.0 != "model" {
        value_after::<IgnoredAny>(b':', body, &mut at)?;
        sign = b',';
    }
    let (name, start) = value_after(b':', body, &mut at)?;
    Some(Named { name, at: start..at, is_json: true })
}

fn in_form(content_type: &str, body: &[u8]) -> Option<Named> {
    let boundary = content_type.split(';').find_map(|part| part.trim().strip_prefix("boundary="))?;
    let delimiter = format!("\r\n--{}", boundary.trim_matches('"'));
    let finder = memchr::memmem::Finder::new(&delimiter);
    let mut start = 0;
    for end in finder.find_iter(body) {
        let part = &body[std::mem::replace(&mut start, end + delimiter.len())..end];
        let Some(head) = memchr::memmem::find(part, b"\r\n\r\n") else { continue };
        let is_model = |word: &str| ["name=\"model\"", "name=model"].contains(&word.trim());
        if String::from_utf8_lossy(&part[..head]).split([';', '\n']).any(is_model) {
            let value = &part[head + 4..];
            return Some(Named {
                name: str::from_utf8(value).ok()?.into(),
                at: end - value.len()..end,
                is_json: false,
            });
        }
    }
    None
}

/// A part of a URL as it was meant.
pub fn decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into()
}

/// The parameter `model` of a query.
pub fn in_query(query: &str) -> Option<String> {
    query.split('&').find_map(|pair| pair.strip_prefix("model=")).map(decode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_outer_model_counts_and_only_it_is_replaced() {
        let body = br#" {"a":{"model":"x"},"t":1.50 ,"s":"\"model\":\"y\"", "n":null,"model" : "q\/b" ,"z":1e400}"#;
        let named = Named::find("", body).unwrap();
        assert_eq!(named.name, "q/b");
        let expected = br#" {"a":{"model":"x"},"t":1.50 ,"s":"\"model\":\"y\"", "n":null,"model" :"a\"b" ,"z":1e400}"#;
        assert_eq!(named.replace(body, "a\"b"), expected[..]);
        for body in ["", "{", "{}", "[]", r#"{"model":7}"#, r#"{"a":{"model":"x"}}"#, r#"{"model":"x"#] {
            assert_eq!(Named::find("application/json", body.as_bytes()), None, "{body}");
        }
    }

    #[test]
    fn a_form_names_its_model() {
        let form = |model: &str| {
            format!(
                "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"model\"\r\n\r\nname=\"model\"\r\n\r\nx\
                 \r\n--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\n{model}\r\n--b--\r\n"
            )
        };
        let named = Named::find("multipart/form-data; boundary=\"b\"", form("ear").as_bytes()).unwrap();
        assert_eq!((&*named.name, named.replace(form("ear").as_bytes(), "whisper")), ("ear", form("whisper").into()));
    }

    #[test]
    fn the_longest_whole_prefix_wins() {
        let model = |prefix: &str| Model { prefix: Some(prefix.into()), ..Model::new("m".into(), Vec::new()) };
        let models = [model("/a"), model("/a/b")];
        let found = ["/a", "/a/bc", "/a/b/c", "/ab"].map(|path| by_prefix(&models, path));
        assert_eq!(found, [Some((0, "/")), Some((0, "/bc")), Some((1, "/c")), None]);
    }
}
