//! PTX text to tokens.

use crate::Error;

/// A word (name, directive, dotted opcode or number), a quoted string, or one punctuation mark.
#[derive(Debug, Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: u32,
}

pub fn tokens(text: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let (mut rest, mut line) = (text, 1);
    while let Some(first) = rest.chars().next() {
        let (len, keep) = match first {
            '/' if rest.starts_with("//") => (rest.find('\n').unwrap_or(rest.len()), false),
            '/' if rest.starts_with("/*") => (rest[2..].find("*/").map_or(rest.len(), |end| end + 4), false),
            '"' => (rest[1..].find('"').map_or(rest.len(), |end| end + 2), true),
            _ if first.is_ascii() && in_word(first as u8) => (word_len(rest.as_bytes()), true),
            _ => (first.len_utf8(), !first.is_whitespace() && first != '\0'),
        };
        let (text, after) = rest.split_at(len);
        if keep {
            tokens.push(Token { text, line });
        }
        line += text.bytes().filter(|&byte| byte == b'\n').count() as u32;
        rest = after;
    }
    tokens
}

fn in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte)
}

fn word_len(bytes: &[u8]) -> usize {
    let mut len = 0;
    loop {
        match bytes[len..] {
            [b':', b':', ..] => len += 2,
            [byte, ..] if in_word(byte) => len += 1,
            _ => return len,
        }
    }
}

/// An integer literal in any of PTX's bases.
pub fn integer(text: &str) -> Option<u64> {
    let (digits, radix) = match text.strip_suffix('U').unwrap_or(text) {
        text if text.starts_with("0x") || text.starts_with("0X") => (&text[2..], 16),
        text if text.starts_with("0b") || text.starts_with("0B") => (&text[2..], 2),
        text if text.starts_with('0') => (text, 8),
        text => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

/// A position in a run of tokens.
#[derive(Debug, Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [Token<'a>],
    last_line: u32,
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a [Token<'a>]) -> Self {
        Self { rest, last_line: rest.last().map_or(1, |token| token.line) }
    }

    pub fn line(&self) -> u32 {
        self.rest.first().map_or(self.last_line, |token| token.line)
    }

    pub fn error(&self, reason: impl Into<String>) -> Error {
        Error::Parse { line: self.line(), reason: reason.into() }
    }

    /// The next token, or the empty string at the end.
    pub fn peek(&self) -> &'a str {
        self.rest.first().map_or("", |token| token.text)
    }

    pub fn take(&mut self) -> Result<&'a str, Error> {
        let (first, rest) = self.rest.split_first().ok_or_else(|| self.error("the text ends too early"))?;
        self.rest = rest;
        Ok(first.text)
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.peek() == text && self.take().is_ok()
    }

    pub fn expect(&mut self, text: &str) -> Result<(), Error> {
        if self.eat(text) { Ok(()) } else { Err(self.error(format!("expected `{text}`, found `{}`", self.peek()))) }
    }

    /// A size, count or alignment.
    pub fn size(&mut self) -> Result<usize, Error> {
        let text = self.take()?;
        let size = integer(text).and_then(|size| u32::try_from(size).ok());
        size.map(|size| size as usize).ok_or_else(|| self.error(format!("`{text}` is not a size")))
    }

    /// Moves past the next `end` and returns what came before it.
    pub fn until(&mut self, end: &str) -> Result<Self, Error> {
        let found = self.rest.iter().position(|token| token.text == end);
        let len = found.ok_or_else(|| self.error(format!("no `{end}` follows")))?;
        let before = Self::new(&self.rest[..len]);
        self.rest = &self.rest[len + 1..];
        Ok(before)
    }

    /// Skips what is left of line `line`.
    pub fn skip_line(&mut self, line: u32) {
        self.rest = &self.rest[self.rest.iter().take_while(|token| token.line == line).count()..];
    }
}
