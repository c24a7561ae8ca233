//! Splits PTX into tokens.

use crate::Error;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Token<'a> {
    /// A name or an opcode.
    Word(&'a str),
    /// A directive or a modifier, without its dot.
    Dot(&'a str),
    Number(&'a str),
    /// A quoted string.
    Text,
    Punct(u8),
}

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    text: &'a str,
    at: usize,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$'
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// The offset after the last token.
    pub fn position(&self) -> usize {
        self.at
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        self.clone().next()
    }

    /// Takes the next token if it is this punctuation.
    pub fn eat(&mut self, punct: u8) -> bool {
        self.skip_blanks();
        let found = self.rest().first() == Some(&punct);
        self.at += usize::from(found);
        found
    }

    /// Takes the next token if it is a directive or modifier.
    pub fn eat_dot(&mut self) -> Option<&'a str> {
        if !self.eat(b'.') {
            return None;
        }
        let start = self.at;
        self.skip_while(is_word);
        while self.rest().starts_with(b"::") {
            self.at += 2;
            self.skip_while(is_word);
        }
        Some(&self.text[start..self.at])
    }

    /// Moves past the next `;`.
    pub fn skip_statement(&mut self) -> Result<(), Error> {
        self.find(|token| *token == Token::Punct(b';')).map(drop).ok_or_else(|| Error::malformed("a `;` is missing"))
    }

    /// Moves past the `}` that matches the `{` just read, without making tokens.
    pub fn skip_block(&mut self) -> Result<(), Error> {
        let mut depth = 1_usize;
        while depth > 0 {
            self.skip_while(|byte| !matches!(byte, b'{' | b'}' | b'/' | b'"'));
            match self.next() {
                Some(Token::Punct(b'{')) => depth += 1,
                Some(Token::Punct(b'}')) => depth -= 1,
                Some(_) => {}
                None => return Err(Error::malformed("the PTX ends inside a `{ }` block")),
            }
        }
        Ok(())
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn skip_while(&mut self, wanted: impl Fn(u8) -> bool) {
        let rest = self.rest();
        self.at += rest.iter().position(|&byte| !wanted(byte)).unwrap_or(rest.len());
    }

    fn skip_blanks(&mut self) {
        loop {
            self.skip_while(|byte| byte <= b' ');
            match self.rest() {
                [b'/', b'/', ..] => self.skip_while(|byte| byte != b'\n'),
                [b'/', b'*', comment @ ..] => {
                    let end = comment.windows(2).position(|pair| pair == b"*/");
                    self.at += 2 + end.map_or(comment.len(), |end| end + 2);
                }
                _ => return,
            }
        }
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        if let Some(name) = self.eat_dot() {
            return Some(Token::Dot(name));
        }
        let (start, first) = (self.at, *self.rest().first()?);
        self.at += 1;
        Some(match first {
            b'0'..=b'9' => {
                self.skip_while(|byte| is_word(byte) || byte == b'.');
                Token::Number(&self.text[start..self.at])
            }
            b'"' => {
                self.skip_while(|byte| byte != b'"' && byte != b'\n');
                self.at = self.text.len().min(self.at + 1);
                Token::Text
            }
            _ if is_word(first) || first == b'%' => {
                self.skip_while(is_word);
                Token::Word(&self.text[start..self.at])
            }
            _ => {
                // The position must stay on a character boundary.
                self.skip_while(|byte| byte & 0xc0 == 0x80);
                Token::Punct(first)
            }
        })
    }
}

/// The bits of an integer or hexadecimal floating-point literal.
pub(super) fn literal(text: &str) -> Option<i64> {
    let text = text.strip_suffix('U').unwrap_or(text);
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', ..] => (&text[2..], 16),
        [b'0', b'b' | b'B', ..] => (&text[2..], 2),
        [b'0', ..] => (text, 8),
        _ => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok().map(|bits| bits as i64)
}
