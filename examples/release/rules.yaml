- name: major_change
  description: A new major version waits for `markov approve`.
  when: change == "major"
  action: pause
