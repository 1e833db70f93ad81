//! Puts the `ferroce` command before the proxy that MPICH's launcher starts on each host.
//!
//! That launcher forwards the environment, and so the path of a library that the other host may not
//! have unpacked. It has no setting for a prefix, and runs `ssh`, `srun` or the user's own agent.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use crate::process::stand_ins;

type Word = *const c_char;

stand_ins! { real:
    plain [execvp] (file: Word, words: *const Word) -> c_int {
        // The words end with a null, and no other command is looked at twice or allocates.
        let all = (0..).map_while(|at| (!words.is_null()).then(|| *words.add(at)).filter(|it| !it.is_null()));
        let texts = all.clone().map(|word| CStr::from_ptr(word).to_bytes());
        let starts_proxy = |(word, next): (&[u8], &[u8])| {
            next == b"--control-port" && word.strip_suffix(b"\"").unwrap_or(word).ends_with(b"/hydra_pmi_proxy")
        };
        // In first place it is for this host.
        let Some(place @ 1..) = texts.clone().zip(texts.skip(1)).position(starts_proxy) else {
            return real(file, words);
        };
        let prefix = std::env::var("FERROCE_PROXY_PREFIX").unwrap_or_default();
        let prefix: Vec<_> = prefix.split_whitespace().flat_map(CString::new).collect();
        let mut words: Vec<_> = all.chain([ptr::null()]).collect();
        // The prefix itself, or an agent that passes its words on, finds it there already.
        if CStr::from_ptr(words[place - 1]) != c"--" {
            words.splice(place..place, prefix.iter().map(|word| word.as_ptr()));
        }
        real(file, words.as_ptr())
    }
}
