"""The prompts that a draft is measured on, and the other prompts that it is trained from.

A language model wrote both. `HELD_OUT` was fixed before any training, and no training prompt has
one of its subjects.
"""

import random

HELD_OUT = (
    "Why is the sky blue during the day but red at sunset?",
    "I keep waking up at 4 am. What could help?",
    "Write a short poem about a lighthouse.",
    "Draft a polite message asking my landlord to fix the heating.",
    "What's the difference between a virus and a bacterium?",
    "Write a Python function that tells whether a year is a leap year.",
    "Give me three ideas for a child's birthday party.",
    "Who was Cleopatra, and why is she remembered?",
    "A train covers 180 km in 2 hours. What is its average speed?",
    "How do I make pancakes from scratch?",
    "Plan a weekend in Lisbon for two people on a small budget.",
    "Tell me a story about a dragon who is afraid of heights.",
    "Is it better to rent or to buy a house?",
    "Explain recursion to someone who has never programmed.",
    "Rewrite this more formally: hey, can't make it tomorrow, let's do Friday instead.",
    "What should I say when an interviewer asks about my weaknesses?",
    "My laptop gets very hot and the fan is loud. What should I check?",
    "Summarize the plot of Romeo and Juliet.",
    "How does compound interest work?",
    "Write an SQL query that finds the five customers with the most orders.",
    "What are the rules of chess, briefly?",
    "I had an argument with my sister and feel awful. Any advice?",
    "Write a product description for a stainless steel water bottle.",
    "What causes earthquakes?",
    "Can you suggest a name and a slogan for my new bakery?",
    "How can I train for my first 5 km race?",
    "What does the phrase 'break the ice' mean, and where would I use it?",
    "Pretend you are a pirate and describe your ship.",
    "Should schools require uniforms? Argue one side.",
    "How do I undo my last commit in git?",
    "Why did the Berlin Wall fall?",
    "My tomato plants have yellow leaves. What is wrong with them?",
    "What is the trolley problem?",
    "Write a toast for my best friend's wedding.",
    "How do aeroplanes stay in the air?",
    "Make a packing list for a winter camping trip.",
    "What is a prime number? Give some examples.",
    "How do I teach my puppy to sit?",
    "Recommend a few science fiction books and say why.",
    "Hi! What kinds of things can you help me with?",
)

_SUBJECTS = """photosynthesis, climate change, the water cycle, black holes, evolution, the human
heart, DNA, electricity, magnetism, the solar system, coral reefs, honey bees, the Roman Empire, the
French Revolution, the printing press, the Silk Road, the Second World War, democracy, inflation,
supply and demand, taxes, the stock market, machine learning, the internet, encryption, cloud
computing, databases, operating systems, jazz, impressionism, Greek mythology, poetry, stoicism,
free will, memory, meditation, nutrition, vaccines, renewable energy, recycling, social media,
remote work, football, probability, algebra, triangles, Japan, the Amazon rainforest, Isaac Newton,
Marie Curie, Leonardo da Vinci, coffee, electric cars, grammar, friendship, marketing, the moon"""
_GOALS = """learn Spanish, save money, cook rice, bake bread, make vegetable soup, play the guitar,
write a resume, give a presentation, study for an exam, reduce stress, make new friends, start a
small business, lose weight, build muscle, clean an oven, change a flat tyre, paint a room, take
better photos, manage my time, stop procrastinating, ask for a raise, build a website, speed up my
phone, fix slow wifi, look after a cat, keep houseplants alive, travel around Italy, visit New York,
write a novel, apologise to a colleague, choose a career, eat more healthily, learn to swim, move to
a new city, organise a meeting, pay off debt, roast a chicken, protect my passwords"""
_CHARACTERS = """a lonely robot, an old fisherman, a curious fox, a young wizard, a lost astronaut,
a detective, the ocean, autumn rain, a busy market, a haunted library, a brave mouse, a first day at
school, a mountain village, a time traveller, a queen, a summer night"""
_PROGRAMS = """reverses a string, sorts a list, counts the words in a file, computes a factorial,
finds the largest number in a list, removes duplicates, checks for a palindrome, converts Celsius to
Fahrenheit, merges two dictionaries, does a binary search, sums the even numbers, parses a date"""
_OCCASIONS = """thank a teacher, decline an invitation, ask for a day off, complain about a late
delivery, welcome a new colleague, follow up on an application, cancel a subscription, announce a
new product, congratulate a neighbour, ask a professor for more time"""

_FORMS = {
    _SUBJECTS: (
        "Tell me about {}.",
        "Explain {} in simple terms.",
        "Why should I care about {}?",
        "List some interesting facts about {}.",
        "What do people often get wrong about {}?",
        "Write the first paragraph of an essay on {}.",
        "What is the history of {}?",
    ),
    _GOALS: (
        "How do I {}?",
        "I want to {}. Where do I start?",
        "Give me some tips to {}.",
        "What mistakes should I avoid when I try to {}?",
        "Make a step-by-step plan to {}.",
        "I tried to {} and it went badly. Can you help?",
    ),
    _CHARACTERS: (
        "Write a story about {}.",
        "Write a few verses about {}.",
        "Describe {} vividly.",
        "Imagine a conversation about {}.",
    ),
    _PROGRAMS: (
        "Write Python code that {}.",
        "Show me a JavaScript function that {}.",
        "How would you design a program that {}?",
    ),
    _OCCASIONS: ("Write an email to {}.", "Write a friendly note to {}.", "How should I {}?"),
}


def training_prompts():
    """Shuffled, so that any first part is as varied as the whole."""
    prompts = [
        form.format(" ".join(filling.split()))
        for fillings, forms in _FORMS.items()
        for filling in fillings.split(",")
        for form in forms
    ]
    random.Random(0).shuffle(prompts)
    return prompts
