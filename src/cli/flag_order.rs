//! Lets flags stand before a command's name, as kubectl does.

use std::ffi::OsString;

use clap::Command;

/// Moves the names of the command and its subcommand in front of the flags, since only they declare those.
pub fn commands_first(root: &Command, mut words: Vec<OsString>) -> Vec<OsString> {
    let (mut command, mut front, mut at) = (root, 1, 1);
    while let Some(word) = words.get(at).and_then(|word| word.to_str()).filter(|_| command.has_subcommands()) {
        if let Some(named) = command.find_subcommand(word) {
            words[front..=at].rotate_right(1);
            (command, front, at) = (named, front + 1, at + 1);
        } else if word.starts_with('-') && word != "--" {
            // -f takes a value in `apply`, and none in `logs`.
            let next = words.get(at + 1).and_then(|next| command.find_subcommand(next));
            let has_value = next.and_then(|next| takes_value(next, word)).or_else(|| takes_value(root, word));
            at += if has_value == Some(true) { 2 } else { 1 };
        } else {
            break;
        }
    }
    words
}

/// Returns none if neither the command nor one below it has a flag that is spelled exactly so.
fn takes_value(command: &Command, flag: &str) -> Option<bool> {
    let is_spelled = |argument: &&clap::Arg| {
        argument.get_long().is_some_and(|long| flag.strip_prefix("--") == Some(long))
            || argument.get_short().is_some_and(|short| flag == format!("-{short}"))
    };
    let own = command.get_arguments().find(is_spelled).map(|argument| argument.get_action().takes_values());
    own.or_else(|| command.get_subcommands().filter_map(|below| takes_value(below, flag)).max())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn any_flag_may_come_before_the_command() {
        for (typed, read) in [
            ("-A -o json get jobs", "get -A -o json jobs"),
            ("-nprod --log-level=debug get jobs", "get -nprod --log-level=debug jobs"),
            ("-n get get jobs", "get -n get jobs"),
            ("-f logs job/db", "logs -f job/db"),
            ("-f db.yaml apply", "apply -f db.yaml"),
            ("--role editor token -n a create ann", "token create --role editor -n a ann"),
            ("exec db -- get -n", "exec db -- get -n"),
            ("-n", "-n"),
        ] {
            let words = format!("berth {typed}").split(' ').map(Into::into).collect();
            let moved = super::commands_first(&crate::cli::arguments::Arguments::command(), words);
            assert_eq!(moved[1..].join(" ".as_ref()), read);
        }
    }
}
